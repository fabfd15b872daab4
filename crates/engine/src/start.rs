//! A new run with all that it is given, decided and not yet recorded.

use std::collections::BTreeMap;
use std::sync::Arc;

use nachtwerk_core::Digest;
use nachtwerk_core::artifact::{Blob, Spec, Type};
use nachtwerk_core::graph::Graph;
use nachtwerk_core::run::{Effect, Event, Run, Terms};
use nachtwerk_store::Feature;

use crate::{Error, Result};

/// What a run is given besides its spec.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    pub digests: BTreeMap<Type, Digest>,
    /// Those that are not stored yet.
    pub blobs: Vec<Blob>,
    pub terms: Terms,
}

impl Inputs {
    pub fn add(&mut self, ty: Type, blob: Blob) {
        self.digests.insert(ty, blob.digest.clone());
        self.blobs.push(blob);
    }

    /// For a run that goes on from `run`, and has to earn its consents anew.
    pub fn of(run: &Run) -> Self {
        Self {
            digests: run.inputs().clone(),
            blobs: Vec::new(),
            terms: Terms { is_supervised: run.terms().is_supervised, ..Terms::default() },
        }
    }
}

/// A new run with its first event applied, not yet recorded.
pub(crate) struct Start {
    pub feature: Feature,
    pub event: Event,
    pub run: Run,
    pub effects: Vec<Effect>,
    pub blobs: Vec<Blob>,
    pub after: Option<String>,
}

impl Start {
    /// `after` is the ended run that this one follows.
    pub fn new(
        mut feature: Feature,
        graph: &Arc<Graph>,
        spec: Option<&Spec>,
        given: &Inputs,
        base: &str,
        released: bool,
        after: Option<String>,
    ) -> Result<Self> {
        let spec_blob = spec.map(Blob::json);
        feature.spec = spec_blob.as_ref().map(|blob| blob.digest.clone());
        let blobs: Vec<_> =
            [Blob::json(&graph.source)].into_iter().chain(spec_blob).chain(given.blobs.clone()).collect();
        match spec {
            Some(spec) => feature.title = spec.label().to_owned(),
            None if feature.title.is_empty() => feature.title.clone_from(&graph.name),
            None => {}
        }
        feature.spec_id = spec.and_then(|spec| spec.id.as_deref()).map(Spec::key).unwrap_or_default();
        let inputs = given.digests.clone().into_iter().chain(feature.spec.clone().map(|it| (Type::Spec, it))).collect();
        let event = Event::Queued { inputs, base: base.to_owned(), released, terms: given.terms.clone() };
        let mut run = Run::new(graph.clone());
        let effects = run.apply(&event).map_err(|source| Error::Illegal { feature: feature.id.clone(), source })?;
        Ok(Self { feature, event, run, effects, blobs, after })
    }
}
