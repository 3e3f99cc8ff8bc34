# ropekit_build_per_isa(NAME SOURCE) adds SOURCE to the library once for each instruction set, with
# the macro ROPEKIT_ISA set to baseline, avx2 or avx512.
set(ROPEKIT_ISAS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND ROPEKIT_ISAS avx2 avx512)
endif()
set(ROPEKIT_FLAGS_avx2 -mavx2 -mf16c)
set(ROPEKIT_FLAGS_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)

function(ropekit_build_per_isa name source)
  foreach(isa IN LISTS ROPEKIT_ISAS)
    set(copy ${PROJECT_BINARY_DIR}/per_isa/${name}_${isa}.cpp)
    file(CONFIGURE OUTPUT ${copy} CONTENT
         "#define ROPEKIT_ISA ${isa}\n#include \"../${source}\"  // NOLINT(bugprone-suspicious-include)\n")
    target_sources(ropekit_objects PRIVATE ${copy})
    # Without errno and traps, the compiler may vectorise square roots and selections.
    set_property(SOURCE ${copy} PROPERTY COMPILE_OPTIONS
                 ${ROPEKIT_FLAGS_${isa}} -fno-math-errno -fno-trapping-math)
  endforeach()
endfunction()
