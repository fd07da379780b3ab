# Real k3s and real RKE2, each once as the consumer. docs/lab.md describes the scripts.
name: Real clusters

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * 1" # The channel moves on to each new patch release.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  peer:
    name: ${{ matrix.consumer }} offloads to ${{ matrix.provider }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { consumer: k3s, provider: rke2 }
          - { consumer: rke2, provider: k3s }
    env:
      CONSUMER: ${{ matrix.consumer }}
      PROVIDER: ${{ matrix.provider }}
      CONSUMER_KUBECONFIG: /tmp/consumer.yaml
      PROVIDER_KUBECONFIG: /tmp/provider.yaml
      CHANNEL: v1.34
      IMAGE: vk:real
      TEST_IMAGE: busybox:1.36
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4

      - name: Install vk and build its image
        run: |
          make .venv/.test
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
          docker build --tag "$IMAGE" .
          docker save --output /tmp/vk.tar "$IMAGE"

      - name: Install both clusters
        timeout-minutes: 20
        run: |
          sudo modprobe --all br_netfilter overlay
          sudo sysctl fs.inotify.max_user_instances=1024
          .ci/real/install "$CONSUMER" "$CHANNEL" /tmp/vk.tar "$CONSUMER_KUBECONFIG"
          .ci/real/install "$PROVIDER" "$CHANNEL" /tmp/vk.tar "$PROVIDER_KUBECONFIG"

      - name: Logs and exec, with the egress selector at its default
        run: .ci/real/scenario "$CONSUMER" "$IMAGE"

      - name: End-to-end tests
        run: .ci/real/tests -ra

      - name: The servers' logs
        if: failure()
        run: |
          docker exec k3s journalctl --no-pager --lines 300 --unit k3s || true
          docker exec rke2 journalctl --no-pager --lines 300 --unit rke2-server || true
