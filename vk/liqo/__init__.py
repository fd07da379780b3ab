"""The hook: tunnels for the nodes of Liqo and other virtual kubelets, which hold none."""
