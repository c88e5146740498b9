from raydp.cli import main

main()
