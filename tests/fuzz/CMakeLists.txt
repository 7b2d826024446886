if(RECURC_FUZZ)
  set(readers ${PROJECT_SOURCE_DIR}/tools/recurc)
  add_executable(recurc-fuzz Fuzz.cpp
    ${readers}/Array.cpp ${readers}/Case.cpp ${readers}/Safetensors.cpp)
  target_link_libraries(recurc-fuzz PRIVATE recurc-sources)
  target_link_options(recurc-fuzz PRIVATE -fsanitize=fuzzer,address,undefined)
else() # for the linter
  add_library(recurc-fuzz OBJECT EXCLUDE_FROM_ALL Fuzz.cpp)
  target_link_libraries(recurc-fuzz PRIVATE recurc nlohmann_json::nlohmann_json)
  target_include_directories(recurc-fuzz SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
endif()
