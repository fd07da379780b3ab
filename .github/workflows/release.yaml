# CONTRIBUTING.md says how to release, and what this needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3

      - name: Make the charts and the CLI default to the image
        run: |
          : "${REGISTRY:?Set the repository variable REGISTRY to the host of the container registry.}"
          repository="$REGISTRY/${GITHUB_REPOSITORY,,}"
          python .ci/stamp.py "$GITHUB_REF_NAME" "$repository"
          echo "REPOSITORY=$repository" >>"$GITHUB_ENV"

      - name: Build the wheel and the charts
        run: |
          pip install --constraint constraints.txt hatchling
          hatchling build --target wheel
          helm package charts/vk charts/vk-liqo --destination dist

      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}

      - name: Publish the image
        run: >-
          docker buildx build --push --platform linux/amd64,linux/arm64
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          --tag "$REPOSITORY:${GITHUB_REF_NAME#v}" .

      - name: Publish the charts
        run: for chart in dist/*.tgz; do helm push "$chart" "oci://$REPOSITORY/charts"; done

      - name: Publish the wheel
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
