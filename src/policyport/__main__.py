from policyport.cli import main

main()
