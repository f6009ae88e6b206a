from umbel.cli.main import main

main()
