from genloop.cli import main

main()
