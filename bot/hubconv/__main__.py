from hubconv.cli import main

main()
