-- The server's side of logical replication. Transactions count as long from $1 milliseconds on.
select json_build_object(
  'role', quote_ident(session_user),
  'settings', (
    select json_object_agg(name, json_build_object(
      'value', setting, 'is_from_command', source = 'command line', 'needs_restart', context = 'postmaster'
    ))
    from pg_settings
    where name in ('wal_level', 'max_replication_slots', 'max_wal_senders', 'max_slot_wal_keep_size', 'synchronous_standby_names')
  ),
  'slots', array(
    select json_build_object(
      'name', slot_name,
      'is_active', active,
      'is_lost', wal_status is not distinct from 'lost',
      'retained_bytes', greatest(pg_current_wal_lsn() - restart_lsn, 0),
      'lag_bytes', greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0)
    )
    from pg_replication_slots order by slot_name
  ),
  'senders', (select count(*) from pg_stat_replication where application_name is distinct from 'belfry doctor'),
  'standbys', array(
    select distinct quote_ident(application_name) from pg_stat_replication
    where application_name <> '' and application_name not like 'belfry %'
  ),
  'has_other_sync_standby', exists (
    -- Only some roles may see a standby's state.
    select from pg_stat_replication where coalesce(sync_state, 'sync') = 'sync' and application_name not like 'belfry %'
  ),
  'long_writers', array(
    select pid from pg_stat_activity
    where backend_xid is not null and xact_start < now() - $1::int8 * interval '1 millisecond'
    order by xact_start limit 10
  )
)::text
