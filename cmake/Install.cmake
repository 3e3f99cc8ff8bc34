# What `cmake --install` gives: the library, its headers, a CMake package and a pkg-config file.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ropekit)

install(TARGETS ropekit EXPORT ropekit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ropekit TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

# The library depends on no other target, so its exported one is the whole package.
install(EXPORT ropekit NAMESPACE ropekit:: FILE ropekitConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(ropekitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ropekitConfigVersion.cmake DESTINATION ${package_dir})

# Paths start from the file's own folder, so that they hold for any --prefix.
file(RELATIVE_PATH includedir_from_libdir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN ROPEKIT_RUNTIME_FLAGS " " runtime_flags)  # empty for a shared library
configure_file(cmake/ropekit.pc.in ropekit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ropekit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
