from aefs_rec.cli.main import main

main()
