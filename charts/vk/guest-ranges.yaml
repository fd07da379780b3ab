# Addresses that a guest may not reach. The chart and the agent both read this file.

# Closed on every port. Clouds keep their metadata services here.
special:
  - 0.0.0.0/8
  - 127.0.0.0/8
  - 169.254.0.0/16
  - 192.0.0.0/24
  - 224.0.0.0/3
  - 100.100.100.200/32  # Alibaba.
  - 168.63.129.16/32  # Azure.
  - "::/3"  # Holds the forms that stand for an IPv4 address.
  - "2002::/16"  # 6to4.
  - "fe00::/7"
  - "fd00:ec2::/32"
  - "fd20:ce::254/128"

# Closed but for the usual port of the consumer's API.
private: [10.0.0.0/8, 100.64.0.0/10, 172.16.0.0/12, 192.168.0.0/16, 198.18.0.0/15, "fc00::/7"]
