//! The one way in. REST and GraphQL are both made from these endpoints, so they cannot differ.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use drover_model::names::{self, shorten};
use drover_model::{Error, ErrorKind, Method, Operation, Result, Route};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::sync::{OwnedMutexGuard, mpsc};

use super::passwords::Attempts;
use super::sso::ProviderCache;
use crate::app::App;
use crate::caller::Caller;

/// What an operation returned.
pub trait Output: Any + Send {
    fn to_json(&self) -> Vec<u8>;
    fn to_value(&self) -> Value;
}

impl<T: Serialize + Send + 'static> Output for T {
    fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("the API's types have text keys")
    }

    fn to_value(&self) -> Value {
        serde_json::to_value(self).expect("the API's types have text keys")
    }
}

pub enum Answer {
    One(Box<dyn Output>),
    Many(BoxStream<'static, Result<Box<dyn Output>>>),
}

/// The items of a stream, filled by a task that ends when this is dropped.
pub type Feed<T> = mpsc::Receiver<Result<T>>;

pub fn feed<T: Send + 'static, F>(fill: impl FnOnce(mpsc::Sender<Result<T>>) -> F) -> Feed<T>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(8);
    let filling = fill(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            outcome = filling => if let Err(error) = outcome {
                let _ = sender.send(Err(error)).await;
            },
        }
    });
    receiver
}

type Handler = Box<dyn Fn(App, Caller, &Value) -> BoxFuture<'static, Result<Answer>> + Send + Sync>;

pub struct Endpoint {
    pub route: Route,
    pub section: &'static str,
    pub is_public: bool,
    pub is_stream: bool,
    /// JSON Schemas, which refer to the catalogue's definitions.
    pub arguments: Value,
    pub output: Value,
    handler: Handler,
}

pub struct Catalogue {
    pub endpoints: Vec<Endpoint>,
    generator: Mutex<SchemaGenerator>,
    section: &'static str,
}

impl Default for Catalogue {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { endpoints: Vec::new(), generator: settings.into_generator().into(), section: "" }
    }
}

impl Catalogue {
    pub fn section(&mut self, name: &'static str) -> &mut Self {
        self.section = name;
        self
    }

    pub fn call<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<O::Output>> + Send + 'static,
    {
        self.add(false, function, |output| Answer::One(Box::new(output)))
    }

    pub fn public<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<O::Output>> + Send + 'static,
    {
        self.call(function).endpoints.last_mut().expect("just added").is_public = true;
        self
    }

    pub fn stream<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<Feed<O::Output>>> + Send + 'static,
    {
        self.add(true, function, |mut feed| {
            let items = futures_util::stream::poll_fn(move |context| feed.poll_recv(context));
            Answer::Many(items.map(|item| item.map(|item| Box::new(item) as Box<dyn Output>)).boxed())
        })
    }

    fn add<O: Operation, T: 'static, F>(
        &mut self,
        is_stream: bool,
        function: fn(App, Caller, O) -> F,
        answer: fn(T) -> Answer,
    ) -> &mut Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let handler: Handler =
            Box::new(move |app, caller, arguments| {
                match serde_path_to_error::deserialize::<_, O>(arguments) {
                    Ok(operation) => {
                        function(app, caller, operation).map(move |outcome| outcome.map(answer)).boxed()
                    }
                    Err(error) => std::future::ready(Err(Error::invalid(shorten(
                        &error.to_string().replacen("input.", "", 1),
                        500,
                    ))))
                    .boxed(),
                }
            });
        let (arguments, output) =
            (O::json_schema(self.generator.get_mut()).into(), self.schema_of::<O::Output>());
        self.endpoints.push(Endpoint {
            route: O::ROUTE,
            section: self.section,
            is_public: false,
            is_stream,
            arguments,
            output,
            handler,
        });
        self
    }

    pub fn schema_of<T: JsonSchema>(&self) -> Value {
        self.generator.lock().subschema_for::<T>().into()
    }

    pub fn definitions(&self) -> Map<String, Value> {
        self.generator.lock().definitions().clone()
    }

    pub fn endpoint<O: Operation>(&self) -> &Endpoint {
        self.endpoints
            .iter()
            .find(|endpoint| endpoint.route.name == O::ROUTE.name)
            .expect("it is in the catalogue")
    }
}

impl Endpoint {
    pub fn is_change(&self) -> bool {
        self.route.method != Method::Get
    }

    /// `arguments` is an error if the interface could not even read them, which is a refusal too.
    pub async fn call(&'static self, app: App, caller: Caller, arguments: Result<Value>) -> Result<Answer> {
        let began = Instant::now();
        let calling = async move {
            let outcome = match &arguments {
                Ok(arguments) => self.run(&app, &caller, arguments).await,
                Err(error) => Err(error.clone()),
            };
            if let Err(error) = &outcome {
                self.note_failure(&app, &caller, arguments.unwrap_or_default(), error).await;
            }
            let label = outcome.as_ref().map_or_else(|error| error.kind.as_str(), |_| "ok");
            app.metrics
                .request_seconds
                .with_label_values(&[self.route.name, label])
                .observe(began.elapsed().as_secs_f64());
            outcome
        };
        if !self.is_change() {
            return calling.await;
        }
        // A change goes on to its end if the client hangs up, or memory and the database could disagree.
        tokio::spawn(calling)
            .await
            .unwrap_or_else(|_| Err(Error::internal("the request failed; the scheduler's log says why")))
    }

    async fn run(&self, app: &App, caller: &Caller, arguments: &Value) -> Result<Answer> {
        if !self.is_public {
            caller.identity()?;
        }
        names::text("the reason", caller.origin.reason.as_deref())?;
        (self.handler)(app.clone(), caller.clone(), arguments).await
    }

    async fn note_failure(&self, app: &App, caller: &Caller, mut arguments: Value, error: &Error) {
        match error.kind {
            ErrorKind::Internal => return tracing::error!("{} failed: {error}", self.route.name),
            ErrorKind::Unavailable => return,
            // A mistyped search is no refusal. `NotFound` is, since that is how a hidden thing answers.
            ErrorKind::Invalid if !self.is_change() => return,
            _ => {}
        }
        if caller.identity().is_err() || self.is_public {
            // A name that is no user's may be a password, typed into the wrong box.
            let name =
                arguments["input"]["name"].as_str().filter(|name| app.directory().find(name).is_some());
            let why = if error.kind == ErrorKind::Invalid { "a malformed request" } else { &error.message };
            return app.audit.count_refusal(self.route.action, &caller.origin, name, why);
        }
        abridge(&mut arguments, &mut 200);
        let mut entry = caller
            .entry(self.route.action)
            .refused()
            .reason(caller.origin.reason.as_deref().map(|reason| shorten(reason, 1000)));
        entry = entry.reason(arguments["input"]["reason"].as_str().map(Into::into));
        if let Some(id) = arguments["id"].as_str().filter(|_| self.route.path.starts_with("/jobs/")) {
            entry = entry.job(id);
        }
        if let Some(name) =
            arguments[if self.route.path.starts_with("/hosts/") { "name" } else { "host" }].as_str()
        {
            entry = entry.host(name);
        }
        if let Err(failure) = app
            .record(entry.details(json!({"why": error.message, "code": error.kind, "request": arguments})))
            .await
        {
            tracing::warn!("cannot record that {} was refused {}: {failure}", caller.name, self.route.action);
        }
    }
}

/// Cuts a refused request down to what is worth keeping. `budget` is how many more values may stay.
fn abridge(value: &mut Value, budget: &mut usize) {
    let mut has_room = |value: &mut Value| {
        *budget = budget.saturating_sub(1);
        let has_room = *budget > 0;
        has_room.then(|| abridge(value, budget)).is_some()
    };
    match value {
        Value::String(text) => *text = shorten(text, 2000),
        Value::Array(items) => items.retain_mut(has_room),
        // A webhook's URL is often a secret.
        Value::Object(fields) => {
            fields.retain(|name, value| name.len() < 256 && name != "url" && has_room(value))
        }
        _ => {}
    }
}

/// What the services remember between requests.
#[derive(Default)]
pub struct Guards {
    pub attempts: Attempts,
    pub provider: ProviderCache,
    keys_in_use: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    recorded_reads: Mutex<HashMap<String, Instant>>,
}

impl Guards {
    /// Makes requests with one idempotency key take turns.
    pub async fn hold_key(&self, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut in_use = self.keys_in_use.lock();
            in_use.retain(|_, lock| lock.strong_count() > 0);
            let lock = in_use.get(key).and_then(Weak::upgrade).unwrap_or_default();
            in_use.insert(key.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Whether `note_read` was called for this lately. A live view reads the same output again and again.
    pub fn was_read_lately(&self, key: &str) -> bool {
        self.recorded_reads.lock().get(key).is_some_and(|at| at.elapsed() < Duration::from_secs(600))
    }

    pub fn note_read(&self, key: String) {
        let mut reads = self.recorded_reads.lock();
        if reads.len() >= 10_000 {
            reads.clear();
        }
        reads.insert(key, Instant::now());
    }
}
