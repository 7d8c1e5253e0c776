from dsio.cli.main import main

main()
