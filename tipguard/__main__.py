from tipguard.cli import main

main()
