from vk.cli import main

main()
