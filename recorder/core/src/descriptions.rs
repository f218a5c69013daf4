//! Rows that describe a module, tensor or optimizer: written once, and again upon a change.

use traintape_schemas::detail::{self, Layout, ParameterState};
use traintape_schemas::{Kind, Role, Row, Text};

use crate::HashMap;

/// Calls of a module from this one on share a description, so that memory stays bounded in a loop.
const LAST_DISTINCT_CALL: u32 = 8;

type TensorKey = (Role, Text, Option<u32>, Option<u32>);

#[derive(Debug, Default)]
pub(crate) struct Descriptions {
    tensors: HashMap<TensorKey, detail::Tensor>,
    others: HashMap<(Kind, Text), Option<Text>>,
}

impl Descriptions {
    /// A row that describes the tensor which `subject` observes, unless that is known already.
    pub fn of_tensor(
        &mut self,
        role: Role,
        subject: &Row,
        layout: &Layout,
        parameter: Option<ParameterState>,
    ) -> Option<Row> {
        let key = (role, subject.name.clone(), subject.call.map(|call| call.min(LAST_DISTINCT_CALL)), subject.index);
        if self.tensors.get(&key).is_some_and(|known| known.layout == *layout && known.parameter == parameter) {
            return None;
        }
        let tensor = detail::Tensor { layout: layout.clone(), parameter };
        let row =
            Row { role: Some(role), call: subject.call, index: subject.index, ..Row::new(Kind::Tensor, key.1.clone()) };
        let row = row.with_detail(&tensor);
        self.tensors.insert(key, tensor);
        Some(row)
    }

    /// Whether a row says something other than the last one of its kind and name.
    pub fn is_news(&mut self, row: &Row) -> bool {
        self.others.insert((row.kind, row.name.clone()), row.detail.clone()).as_ref() != Some(&row.detail)
    }
}
