fn main() {
    // For `cfg(Py_3_11)`.
    pyo3_build_config::use_pyo3_cfgs();
}
