#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, RwLock};

use crate::sync::unpoisoned;

/// One value of each type, so that a higher layer can keep state with a driver which knows
/// nothing of it.
#[derive(Default)]
pub(crate) struct Extensions(RwLock<Vec<Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    pub fn get<T: Any + Send + Sync + Default>(&self) -> Arc<T> {
        let find = |all: &[Arc<dyn Any + Send + Sync>]| {
            Arc::clone(all.iter().find(|value| value.is::<T>())?)
                .downcast()
                .ok()
        };
        if let Some(value) = find(&unpoisoned(self.0.read())) {
            return value;
        }
        let mut all = unpoisoned(self.0.write());
        find(&all).unwrap_or_else(|| {
            let value = Arc::<T>::default();
            all.push(value.clone());
            value
        })
    }
}
