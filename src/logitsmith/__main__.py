from logitsmith.cli import main

main()
