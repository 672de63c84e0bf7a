//! `Struct`, and the walks over nests of it and of Python's containers.
//!
//! No walk recurses. Each copies a container's children out when it reaches the container, so
//! user code that runs in mid-walk cannot pull anything from under it.

use pyo3::prelude::*;

mod align;
mod class;
mod convert;
mod cpython;
mod describe;
mod diff;
mod dlpack;
mod equality;
mod fault;
mod fields;
mod fold;
mod hashing;
mod inspect;
mod kind;
mod layout;
mod leaves;
mod lockstep;
mod node;
mod pairs;
mod pickling;
mod pieces;
mod rebuild;
mod registry;
mod release;
mod text;
mod trail;
mod validation;

type Object<'py> = Bound<'py, PyAny>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_DEPTH", trail::MAX_DEPTH)?;
    module.add_class::<class::Struct>()?;
    for function in [
        wrap_pyfunction!(convert::from_container, module),
        wrap_pyfunction!(convert::to_odict, module),
        wrap_pyfunction!(convert::to_odict_or_tuple, module),
        wrap_pyfunction!(diff::find_differences, module),
        wrap_pyfunction!(diff::is_same_structure, module),
        wrap_pyfunction!(fault::format_path, module),
        wrap_pyfunction!(fields::has_field, module),
        wrap_pyfunction!(fields::iter_elements, module),
        wrap_pyfunction!(fields::name_list, module),
        wrap_pyfunction!(fields::name_list_with_nones, module),
        wrap_pyfunction!(fields::name_to_index_map, module),
        wrap_pyfunction!(fields::to_elements, module),
        wrap_pyfunction!(fields::update_struct, module),
        wrap_pyfunction!(layout::live_layouts, module),
        wrap_pyfunction!(leaves::flatten, module),
        wrap_pyfunction!(leaves::flatten_with_path, module),
        wrap_pyfunction!(leaves::map_leaves, module),
        wrap_pyfunction!(leaves::pack_sequence_as, module),
        wrap_pyfunction!(pickling::restore_struct, module),
        wrap_pyfunction!(pieces::measure_distance, module),
        wrap_pyfunction!(registry::register_container, module),
        wrap_pyfunction!(registry::registered, module),
        wrap_pyfunction!(validation::find_leaves, module),
        wrap_pyfunction!(validation::validate, module),
    ] {
        module.add_function(function?)?;
    }
    Ok(())
}
