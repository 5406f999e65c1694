from splitserve.cli.main import main

main()
