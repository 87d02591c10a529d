"""Format version 1."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_BLOBS = {"inbox": ["payload"], "tile_indexes": ["data"], "tiles": ["coarse", "fine", "by_rank", "data"]}


def upgrade() -> None:
    op.create_table(
        "alerts",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("event_id", sa.Text(), nullable=False),
        sa.Column("run_key", sa.BigInteger(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("payload", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("event_id", name="alerts_identity"),
    )
    op.create_index("alerts_due", "alerts", ["due_at"])
    op.create_table(
        "attempts",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("attempt", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("first_step", sa.BigInteger()),
        sa.Column("last_step", sa.BigInteger()),
        sa.Column("first_time", sa.Double()),
        sa.Column("last_time", sa.Double()),
        sa.Column("status", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("failed_rank", sa.Integer()),
        sa.Column("ended_at", sa.Double()),
        sa.Column("first_seen", sa.Double()),
        sa.PrimaryKeyConstraint("run_key", "attempt"),
    )
    op.create_table(
        "deleted_runs",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "documents",
        sa.Column("kind", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("document", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("kind", "key"),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_key", sa.BigInteger(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("time", sa.Double()),
        sa.Column("step", sa.BigInteger()),
        sa.Column("rank", sa.Integer()),
        sa.Column("node", sa.Text()),
        sa.Column("message", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("run_key", "digest", name="events_identity"),
    )
    op.create_table(
        "findings",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("document", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_key"),
    )
    op.create_table(
        "gpus",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("node", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("identity", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("slot", sa.Integer(), nullable=False),
        sa.Column("index", sa.Integer(), nullable=False),
        sa.Column("uuid", sa.Text()),
        sa.Column("name", sa.Text()),
        sa.Column("rank", sa.Integer()),
        sa.Column("latest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_key", "node", "identity"),
    )
    op.create_table(
        "inbox",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_key", sa.BigInteger(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("damaged", sa.Boolean(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("inbox_by_run", "inbox", ["run_key", "id"])
    op.create_table(
        "ranks",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("attempt", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("rank", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("last_seen", sa.Double(), nullable=False),
        sa.Column("node", sa.Text()),
        sa.Column("stage", sa.Integer()),
        sa.Column("step", sa.BigInteger()),
        sa.Column("step_seen", sa.Double()),
        sa.Column("heartbeat_step", sa.BigInteger()),
        sa.Column("phase", sa.Text()),
        sa.Column("phase_age", sa.Double()),
        sa.Column("heartbeat_seen", sa.Double()),
        sa.Column("status", sa.Text()),
        sa.Column("batch_step", sa.BigInteger()),
        sa.Column("last_time", sa.Double()),
        sa.PrimaryKeyConstraint("run_key", "attempt", "rank"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "runs",
        sa.Column("key", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("last_seen", sa.Double(), nullable=False),
        sa.Column("step_seen", sa.Double(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.BigInteger()),
        sa.Column("ended", sa.Text()),
        sa.Column("stepping", sa.Boolean(), nullable=False),
        sa.Column("longest_pause", sa.Double(), nullable=False),
        sa.Column("declared_stall_after", sa.Double()),
        sa.Column("stall_after", sa.Double(), nullable=False),
        sa.Column("declared_loss_metric", sa.Text()),
        sa.Column("loss_metric", sa.Text()),
        sa.Column("inbox_rows", sa.BigInteger(), nullable=False),
        sa.Column("inbox_bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "series",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_key", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("first_step", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("run_key", "name", "attempt", name="series_identity"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "settings",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("search_text", sa.Text(), nullable=False),
        sa.Column("document", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_key"),
    )
    op.create_table(
        "summaries",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("severity", sa.Integer()),
        sa.Column("progress", sa.Double()),
        sa.Column("eta", sa.Double()),
        sa.Column("loss", sa.Double()),
        sa.Column("throughput", sa.Double()),
        sa.Column("efficiency", sa.Double()),
        sa.Column("document", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_key"),
    )
    op.create_table(
        "tags",
        sa.Column("run_key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("tag", sa.Text(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("run_key", "tag"),
    )
    op.create_table(
        "tile_indexes",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_key", sa.BigInteger(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("run_key", "digest", name="tile_indexes_identity"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tiles",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("series_id", sa.BigInteger(), nullable=False),
        sa.Column("first_step", sa.BigInteger(), nullable=False),
        sa.Column("last_step", sa.BigInteger(), nullable=False),
        sa.Column("steps", sa.Integer(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("first_rank", sa.Integer(), nullable=False),
        sa.Column("last_rank", sa.Integer(), nullable=False),
        sa.Column("damaged", sa.Boolean(), nullable=False),
        sa.Column("index_id", sa.BigInteger(), nullable=False),
        sa.Column("coarse_level", sa.Integer()),
        sa.Column("fine_level", sa.Integer()),
        sa.Column("by_rank_level", sa.Integer()),
        sa.Column("coarse", sa.LargeBinary()),
        sa.Column("fine", sa.LargeBinary()),
        sa.Column("by_rank", sa.LargeBinary()),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("tiles_by_index", "tiles", ["index_id"])
    op.create_index("tiles_by_series", "tiles", ["series_id", "last_step"])
    if op.get_bind().dialect.name == "postgresql":
        for table, columns in _BLOBS.items():
            for column in columns:  # Compressed already, or too short-lived to be worth it.
                op.execute(f"ALTER TABLE {table} ALTER COLUMN {column} SET STORAGE EXTERNAL")
        # The inbox is written and emptied all the time: take its space back early.
        op.execute(
            "ALTER TABLE inbox SET "
            "(autovacuum_vacuum_scale_factor = 0, toast.autovacuum_vacuum_scale_factor = 0)"
        )
