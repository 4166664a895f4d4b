//! Prints rows as they are measured: as a table, or with `--json` as one object a line.

use serde_json::Value;

pub fn has_flag(flag: &str) -> bool {
    std::env::args().any(|arg| arg == flag)
}

#[derive(Default)]
pub struct Table {
    has_heading: bool,
}

impl Table {
    pub fn row(&mut self, cells: &[(&str, Value)]) {
        if has_flag("--json") {
            return println!("{}", Value::from_iter(cells.iter().cloned()));
        }
        let line = |text: fn(&str, &Value) -> String| {
            let cell = |(name, value): &(&str, Value)| match value {
                Value::String(_) => format!("{:<20}", text(name, value)),
                _ => format!("{:>1$}", text(name, value), name.len().max(8)),
            };
            println!("{}", cells.iter().map(cell).collect::<Vec<_>>().join("  ").trim_end());
        };
        if !std::mem::replace(&mut self.has_heading, true) {
            line(|name, _| name.replace('_', " "));
        }
        line(|_, value| match value {
            Value::String(text) => text.clone(),
            Value::Null => "-".into(),
            number => number.to_string(),
        });
    }
}

pub fn whole(number: f64) -> Value {
    (number.round() as i64).into()
}

pub fn hundredths(number: f64) -> Value {
    ((number * 100.0).round() / 100.0).into()
}
