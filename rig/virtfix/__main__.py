from virtfix.cli import main

main()
