"""The program `vk`. The pods of a peering start without the command line, which takes 1.5 MiB."""

import sys


def main() -> None:
    if sys.argv[1:2] in (["node"], ["agent"], ["gateway"]):
        from vk.daemon import start

        start.main(sys.argv[1:])
    else:
        from vk import cli

        cli.main()


if __name__ == "__main__":
    main()
