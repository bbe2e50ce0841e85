from benchmarks.step import main

main()
