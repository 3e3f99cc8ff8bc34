file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
target_sources(ropekit_objects PRIVATE ${sources})

# config/ needs nlohmann/json. A pip build has it from PyPI, which ships no CMake package.
option(ROPEKIT_CONFIG_READER "Build the config reader when nlohmann/json is found" ON)
set(ROPEKIT_HAS_CONFIG_READER OFF)
if(ROPEKIT_CONFIG_READER)
  find_package(nlohmann_json 3.9 QUIET)
  if(nlohmann_json_FOUND)
    get_target_property(json_include nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
  else()
    find_package(Python QUIET COMPONENTS Interpreter)
    if(Python_FOUND)
      execute_process(
        COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json; print(nlohmann_json.get_include())"
        OUTPUT_VARIABLE json_include OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    endif()
  endif()
  if(json_include)
    set(ROPEKIT_HAS_CONFIG_READER ON)
  endif()
endif()

if(ROPEKIT_HAS_CONFIG_READER)
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/config/*.cpp)
  target_sources(ropekit_objects PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O1)  # builds much sooner
  target_include_directories(ropekit_objects SYSTEM PUBLIC ${json_include})
elseif(ROPEKIT_PYTHON)
  message(FATAL_ERROR "The Python extension needs nlohmann/json: pip install nlohmann-json")
else()
  message(STATUS "ropekit: building without the config reader, which needs nlohmann/json")
endif()
target_compile_definitions(ropekit_objects PUBLIC
  ROPEKIT_HAS_CONFIG_READER=$<BOOL:${ROPEKIT_HAS_CONFIG_READER}>)
