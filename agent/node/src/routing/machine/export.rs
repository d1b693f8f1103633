//! Lists the node's blocks in the export table. A claim's route there comes and goes with its pod's veth.

use berth_proto::{
    kernel::{Item, Route},
    notice::{Notice, Topic},
};

use super::Routing;
use crate::health::update::Update;

impl Routing {
    /// The priority of a routing rule that looks up the table. Its packets would be refused by the routes there.
    fn user_of(&self, table: u32) -> Option<u32> {
        self.host.survey.rules.iter().find(|rule| rule.table == table).map(|rule| rule.priority)
    }

    /// None unless it is safe to put unreachable routes there.
    pub(super) fn export_table(&self) -> Option<u32> {
        self.settings.export_table.filter(|table| self.user_of(*table).is_none())
    }

    pub(super) fn export_blocks(&mut self) {
        let Some(table) = self.settings.export_table else { return };
        let user = self.user_of(table);
        let blocks = self.local.blocks.iter().filter(|_| self.local.are_confirmed && user.is_none());
        let delta =
            self.mesh.set_exports(blocks.map(|block| Item::Route(Route::exported(table, *block, None))).collect());
        self.write_unless_comparing(delta);
        let notice = user.map(|priority| {
            let cause = format!("the routing rule {priority} uses table {table}, so the blocks are not exported");
            Notice::with_cure(cause, "give --export-table a number that nothing else uses").fault()
        });
        self.show(Update::Notices(Topic::ExportTable, notice.into_iter().collect()));
    }
}
