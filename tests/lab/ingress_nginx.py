"""What ingress-nginx would dial for a Service, by the rules in its source."""

NAME_PREFIX = 57  # So much of a Service's name survives in a generated name.


def upstreams(service, port_name, slices):
    """The addresses and ports that the controller takes from these slices for one TCP port."""
    name = service["metadata"]["name"]
    (wanted,) = (each for each in service["spec"]["ports"] if each.get("name", "") == port_name)
    numeric = wanted["targetPort"] if isinstance(wanted["targetPort"], int) else None
    return {
        (address, number)
        for each in slices
        if each["metadata"]["labels"].get("kubernetes.io/service-name") == name
        if each["metadata"]["name"].startswith(name[:NAME_PREFIX])
        for port in each["ports"] or []
        if port["protocol"] == "TCP"
        if (number := port["port"] if port["name"] == port_name else numeric)
        for endpoint in each["endpoints"] or []
        if endpoint["conditions"].get("ready") is not False
        for address in endpoint["addresses"]
    }
