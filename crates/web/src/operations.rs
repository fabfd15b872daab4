//! The list of operations. The API's routes, its OpenAPI description and the MCP tools are all made from it, so they
//! cannot drift apart.

use std::sync::{Arc, LazyLock};

use futures_util::future::BoxFuture;
use nachtwerk_engine::costs::Selection;
use nachtwerk_engine::operator::{Action, Listing, Operator, Period, Submission};
use nachtwerk_engine::{Error, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// With the values from the path among them.
pub enum Arguments {
    Query(String),
    Json(Value),
}

type Call = Arc<dyn Fn(Operator, Arguments) -> BoxFuture<'static, Result<String>> + Send + Sync>;

pub struct Operation {
    pub name: &'static str,
    pub reads: bool,
    pub path: &'static str,
    pub about: &'static str,
    pub input: fn(&mut SchemaGenerator) -> Schema,
    pub output: fn(&mut SchemaGenerator) -> Schema,
    /// Gives JSON.
    pub call: Call,
}

fn operation<I, O, F>(
    name: &'static str,
    route: &'static str,
    about: &'static str,
    call: fn(Operator, I) -> F,
) -> Operation
where
    I: DeserializeOwned + JsonSchema + Send + 'static,
    O: Serialize + JsonSchema,
    F: Future<Output = Result<O>> + Send + 'static,
{
    let call: Call = Arc::new(move |operator, arguments| {
        Box::pin(async move {
            let input = match arguments {
                Arguments::Query(query) => serde_urlencoded::from_str(&query).map_err(|error| error.to_string()),
                Arguments::Json(value) => serde_json::from_value(value).map_err(|error| error.to_string()),
            };
            let input =
                input.map_err(|why| Error::Input(format!("the arguments do not fit: {why}; see /openapi.json")))?;
            Ok(serde_json::to_string(&call(operator, input).await?).expect("views have only string keys"))
        })
    });
    let (method, path) = route.split_once(' ').expect("a route starts with its method");
    Operation {
        name,
        reads: method == "GET",
        path,
        about,
        input: I::json_schema,
        output: SchemaGenerator::subschema_for::<O>,
        call,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Of {
    feature: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Into {
    feature: String,
    /// Include what may quote holdouts.
    #[serde(default)]
    holdouts: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OfStep {
    feature: String,
    step: i64,
    /// Include what may quote holdouts.
    #[serde(default)]
    holdouts: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Act {
    feature: String,
    #[serde(flatten)]
    action: Action,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Start {
    /// Needed if there are several.
    project: Option<String>,
    /// A trigger's name or a shipped graph's.
    #[schemars(regex(pattern = "^[a-z0-9-]+$"))]
    graph: String,
    /// The brief or the report, for a graph that takes one.
    #[serde(default)]
    text: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Pause {
    /// Without it, the whole factory.
    project: Option<String>,
    paused: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct After {
    /// The `next` of the page before.
    after: Option<String>,
}

pub static ALL: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    vec![
        operation(
            "overview",
            "GET /overview",
            "What needs a human, what was delivered, what runs and waits, and what it cost",
            |me, Nothing {}| async move { me.overview().await },
        ),
        operation("list_projects", "GET /projects", "The projects' names", |me, Nothing {}| async move {
            Ok(me.projects())
        }),
        operation("list_features", "GET /features", "Features, the newest first", |me, it: Listing| async move {
            me.features(it).await
        }),
        operation(
            "submit",
            "POST /features",
            "Queues a spec. Sending it again changes nothing",
            |me, it: Submission| async move { me.submit(it).await },
        ),
        operation(
            "start",
            "POST /runs",
            "Starts a trigger or a shipped graph for a project",
            |me, it: Start| async move {
                if !it.graph.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-') {
                    return Err(Error::Input(
                        "name a trigger or a shipped graph; a file can be started only from the command line".into(),
                    ));
                }
                me.start(it.project.as_deref(), &it.graph, it.text, None).await
            },
        ),
        operation(
            "show",
            "GET /features/{feature}",
            "A feature's criteria with their evidence, its steps and its question",
            |me, it: Into| async move { me.show(&it.feature, it.holdouts).await },
        ),
        operation(
            "act",
            "POST /features/{feature}/actions",
            "Answers, retries, rewinds, tells, prioritises, cancels, pauses or resumes a feature",
            |me, it: Act| async move { me.act(&it.feature, it.action).await },
        ),
        operation(
            "graph",
            "GET /features/{feature}/graph",
            "A feature's graph, with the state of each node",
            |me, it: Of| async move { me.graph(&it.feature).await },
        ),
        operation(
            "artifacts",
            "GET /features/{feature}/artifacts",
            "The spec, and the newest of what each node gave",
            |me, it: Into| async move { me.artifacts(&it.feature, it.holdouts).await },
        ),
        operation(
            "diff",
            "GET /features/{feature}/diff",
            "The newest build's diff, of up to 2 MiB",
            |me, it: Of| async move { me.diff(&it.feature).await },
        ),
        operation(
            "step",
            "GET /features/{feature}/steps/{step}",
            "What a step was given, its transcript, and what it gave",
            |me, it: OfStep| async move { me.step(&it.feature, it.step, it.holdouts).await },
        ),
        operation(
            "pause",
            "POST /pauses",
            "Pauses or resumes a project or the factory, and lists the pauses",
            |me, it: Pause| async move { me.set_paused(it.project.as_deref(), it.paused).await },
        ),
        operation("costs", "GET /costs", "Calls, tokens and dollars from the ledger", |me, it: Selection| async move {
            me.costs(it).await
        }),
        operation(
            "figures",
            "GET /figures",
            "Deliveries, rounds, escalations, time and cost by day, project, node and model",
            |me, it: Period| async move { me.figures(it).await },
        ),
        operation("actions", "GET /actions", "What humans have done, the newest first", |me, it: After| async move {
            me.deeds(it.after.as_deref()).await
        }),
    ]
});
