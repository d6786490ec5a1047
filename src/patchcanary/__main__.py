from patchcanary.cli import main

main()
