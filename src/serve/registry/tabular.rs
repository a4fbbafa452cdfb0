//! Files of scikit-learn, XGBoost and LightGBM, which their own libraries run.

use std::{fs::File, io::Read, path::Path};

use berth_core::kind::ModelKind;

use super::{
    code::{Code, Dialect},
    found::Found,
};

const LIBRARIES: [&[u8]; 3] = [b"sklearn.", b"xgboost.", b"lightgbm."];
/// A pickle names its class first, and XGBoost's JSON its one key.
const START: u64 = 4096;

pub fn is_model(file: &Path) -> bool {
    let starts_with = |signs: &[&[u8]]| {
        let mut start = Vec::new();
        _ = File::open(file).and_then(|file| file.take(START).read_to_end(&mut start));
        signs.iter().any(|sign| memchr::memmem::find(&start, sign).is_some())
    };
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("joblib" | "bst" | "ubj") => true,
        Some("pkl" | "pickle") => starts_with(&LIBRARIES),
        Some("json") => starts_with(&[br#"{"learner":"#]),
        Some("txt") => starts_with(&[b"tree\nversion=", b"tree\r\nversion="]),
        _ => false,
    }
}

pub fn model_in(file: &Path) -> Found {
    let folder = berth_runtime::python::absolute(file).with_file_name("");
    let requirements = Some(folder.join("requirements.txt")).filter(|file| file.is_file());
    let code = Code { requirements, ..Code::built_in(Dialect::Tabular, file, &folder) };
    Found { code: Some(code), ..Found::new(ModelKind::Python, file.to_owned()) }
}
