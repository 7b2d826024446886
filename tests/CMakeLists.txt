add_subdirectory(runtime)
add_subdirectory(simulator)
