add_subdirectory(dialect)
add_subdirectory(runtime)
add_subdirectory(simulator)
add_subdirectory(fuzz)
