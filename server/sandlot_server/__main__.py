from sandlot_server.cli.main import main

main()
