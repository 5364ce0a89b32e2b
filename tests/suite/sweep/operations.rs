//! The operations that are swept. Each sets up, then does its work in `Run::attempt`.

use super::{Operation, borrowing, owning};

macro_rules! operations {
    (owning: [$($owning:ident),* $(,)?], sharing: [$($sharing:ident),* $(,)?], borrowing: [$($borrowing:ident),* $(,)?] $(,)?) => {
        &[
            $(Operation { name: stringify!($owning), body: owning::$owning, borrows: false },)*
            $(
                #[cfg(target_os = "linux")]
                Operation { name: stringify!($sharing), body: super::sharing::$sharing, borrows: false },
            )*
            $(Operation { name: stringify!($borrowing), body: borrowing::$borrowing, borrows: true },)*
        ]
    };
}

pub const OPERATIONS: &[Operation] = operations! {
    owning: [
        open_a_device,
        allocate,
        register_in_place,
        raw_calls,
        allocate_on_the_device,
        wrap_foreign_handles,
        wait_for_transfers,
        await_transfers,
        drop_transfers,
        events,
        follow_a_raw_event,
        cross_threads,
        split_a_buffer,
        lend,
        free_after,
        pool_grows_and_trims,
        pool_waits,
        build_a_stager,
        stage_small_slices,
        stage_through_one_block,
        stage_through_ordinary_memory,
        stage_through_the_ring,
        stage_jobs,
        await_staged_copies,
        cancel_staged_copies,
        stage_rows_and_fills,
        stage_many_pieces,
        stage_to_new_files,
        ring,
        gather_by_kernel,
        gather_by_batch,
        gather_by_loop,
        enqueue_views,
        record_a_graph,
        pack_and_unpack,
        pack_blocks,
        pack_through_scratch,
        gather_through_scratch,
        copy_images,
        textures,
        export_and_import,
        import_pageable_memory,
    ],
    sharing: [pin_shared_memory, cross_seams, shared_pool],
    borrowing: [
        register_a_borrow,
        scope,
        scope_across_threads,
        lend_in_a_scope,
        gather_in_a_scope,
        gather_through_scratch_in_a_scope,
        copy_images_in_a_scope,
        stage_pinned_slices,
    ],
};
