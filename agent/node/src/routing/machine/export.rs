//! Lists the node's blocks in the export table. A claim's route there comes and goes with its pod's veth.

use berth_proto::{
    kernel::Route,
    notice::{Notice, Topic},
};

use super::Routing;
use crate::health::update::Update;

impl Routing {
    pub(super) fn export_blocks(&mut self) {
        let Some(table) = self.settings.export_table else { return };
        // Packets that look up the table would be refused by the blocks' routes there, and never reach the pods.
        let user = self.host.survey.rules.iter().find(|rule| rule.table == table).map(|rule| rule.priority);
        let blocks = self.local.blocks.iter().filter(|_| self.local.are_confirmed && user.is_none());
        let mut delta = self.mesh.set_exports(blocks.map(|block| Route::exported(table, *block, None)).collect());
        // The comparison that is under way adds only what the kernel lacks, so a restart shows the daemon no change.
        delta.items.retain(|_, add| self.is_settled || !*add);
        if !delta.items.is_empty() {
            self.write(delta);
        }
        let notice = user.map(|priority| {
            let cause = format!("the routing rule {priority} uses table {table}, so the blocks are not exported");
            Notice::with_cure(cause, "give --export-table a number that nothing else uses").fault()
        });
        self.show(Update::Notices(Topic::ExportTable, notice.into_iter().collect()));
    }
}
