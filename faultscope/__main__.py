from faultscope.cli.main import main

main()
