add_executable(recurc-opt recurc-opt/main.cpp)
target_link_libraries(recurc-opt PRIVATE MLIROptLib recurc-lowering)

add_subdirectory(recurc)
