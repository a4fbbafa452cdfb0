//! Short ways to refuse a request, which take the arguments of `format!`.

macro_rules! bad_input {
    ($($message:tt)+) => { berth_core::error::Error::bad_input(format!($($message)+)) };
}

macro_rules! bail {
    ($($message:tt)+) => { return Err(bad_input!($($message)+)) };
}
