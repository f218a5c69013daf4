//! Rows that describe a module, tensor or optimizer: written once, and again upon a change.

use traintape_schemas::detail::{self, Layout, ParameterState};
use traintape_schemas::{Kind, Role, Row, Text};

use crate::{HashMap, digest};

/// Calls of a module from this one on share a description, so that memory stays bounded in a loop.
const LAST_DISTINCT_CALL: u32 = 8;

#[derive(Debug, Default)]
pub(crate) struct Descriptions {
    /// The digests of each tensor's place and of its description.
    tensors: HashMap<u64, u64>,
    others: HashMap<(Kind, Text), Option<Text>>,
}

impl Descriptions {
    /// A row that describes the tensor which `subject` observes, unless that is known already.
    pub fn of_tensor(
        &mut self,
        role: Role,
        subject: &Row,
        layout: &Layout,
        parameter: Option<&ParameterState>,
    ) -> Option<Row> {
        let place = digest((role, &subject.name, subject.call.map(|call| call.min(LAST_DISTINCT_CALL)), subject.index));
        let description = digest((layout, parameter));
        (self.tensors.insert(place, description) != Some(description)).then(|| {
            let row = Row::new(Kind::Tensor, subject.name.clone());
            let tensor = detail::Tensor { layout: layout.clone(), parameter: parameter.cloned() };
            Row { role: Some(role), call: subject.call, index: subject.index, ..row }.with_detail(&tensor)
        })
    }

    /// Whether a row says something other than the last one of its kind and name.
    pub fn is_news(&mut self, row: &Row) -> bool {
        self.others.insert((row.kind, row.name.clone()), row.detail.clone()).as_ref() != Some(&row.detail)
    }
}
