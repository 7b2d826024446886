# A project of its own, which needs only an installed recurc:
#   cmake --install build --prefix PREFIX
#   cmake -S examples/bundle -B app -DCMAKE_PREFIX_PATH=PREFIX && cmake --build app
#   PREFIX/bin/recurc compile examples/bundle/cases.json --target cpu --target sm_80 \
#       --emit bundle -o conv.bundle
#   app/run_bundle conv.bundle [cuda]
cmake_minimum_required(VERSION 3.25)
project(run_bundle LANGUAGES C)

find_package(recurc 0.1 REQUIRED)
add_executable(run_bundle run_bundle.c)
target_link_libraries(run_bundle PRIVATE recurc::runtime)
