from mlxserve.cli.app import main

main()
