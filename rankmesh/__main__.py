from rankmesh.cli.main import main

main()
