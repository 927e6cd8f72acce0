from cfspark.cli import main

main()
