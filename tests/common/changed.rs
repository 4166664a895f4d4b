/// A copy of `base` with other fields, as `..base` cannot make one of a `non_exhaustive` struct.
macro_rules! changed {
    ($base:expr, $($field:ident = $value:expr),+ $(,)?) => {{
        let mut copy = $base;
        $(copy.$field = $value;)+
        copy
    }};
}
