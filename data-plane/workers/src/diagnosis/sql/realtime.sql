-- The schema realtime, once it has been migrated.
select json_build_object(
  'has_ledger', to_regclass('realtime.schema_migrations') is not null,
  'functions', coalesce((
    select json_object_agg(proname, prosrc) from pg_proc where pronamespace = 'realtime'::regnamespace
  ), '{}'),
  'has_row_security', (select relrowsecurity from pg_class where oid = to_regclass('realtime.messages')),
  'has_policy', exists (select from pg_policy where polrelid = to_regclass('realtime.messages') and polpermissive),
  'ungranted', array(
    select rolname from pg_roles
    where rolname in ('anon', 'authenticated', 'service_role') and not (
      has_schema_privilege(oid, 'realtime', 'usage')
      and has_any_column_privilege(oid, to_regclass('realtime.messages'), 'select')
      and has_any_column_privilege(oid, to_regclass('realtime.messages'), 'insert')
    )
    order by rolname
  )
)::text
