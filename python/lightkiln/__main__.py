from lightkiln.cli import main

main()
