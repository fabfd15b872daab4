//! JSON Schemas of the files that users write, for their editors. The configuration's come from its types.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

/// A graph is read key by key, so its schema is written out. A test holds it to the parser.
pub const GRAPH: &str = include_str!("../../graphs/schema.json");

pub fn of<T: JsonSchema>() -> Schema {
    let settings = SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
    settings.with_transform(RecursiveTransform(for_toml)).into_generator().into_root_schema_for::<T>()
}

/// TOML has no null, and a type's default says nothing of the one that applies.
fn for_toml(schema: &mut Schema) {
    schema.remove("default");
    schema.remove("format");
    for (key, null) in [("type", "null".into()), ("enum", Value::Null)] {
        if let Some(Value::Array(choices)) = schema.get_mut(key) {
            choices.retain(|choice| *choice != null);
        }
    }
}
