-- The publication $1. Through to_jsonb, since Postgres 14 has no row filters or column lists.
select json_build_object(
  'name', quote_ident($1),
  'exists', p.oid is not null,
  'is_for_all_tables', coalesce(p.puballtables, false),
  'is_via_root', coalesce(p.pubviaroot, false),
  'unpublished', array_remove(array[
    case when not p.pubinsert then 'INSERT' end,
    case when not p.pubupdate then 'UPDATE' end,
    case when not p.pubdelete then 'DELETE' end,
    case when not p.pubtruncate then 'TRUNCATE' end
  ], null),
  'streamed', array(
    select json_build_object(
      'id', c.oid::int8,
      'name', format('%I.%I', t.schemaname, t.tablename),
      'subscribed_as', (case when r.oid is null then coalesce(pg_partition_root(c.oid)::oid, c.oid) else c.oid end)::int8,
      'row_filter', to_jsonb(t) -> 'rowfilter',
      'columns', case when to_jsonb(r) ->> 'prattrs' is not null then to_jsonb(t) -> 'attnames' end,
      'is_internal', t.schemaname = 'realtime'
    )
    from pg_publication_tables t
    join pg_namespace n on n.nspname = t.schemaname
    join pg_class c on c.relnamespace = n.oid and c.relname = t.tablename
    left join pg_publication_rel r on r.prpubid = p.oid and r.prrelid = c.oid
    where t.pubname = p.pubname
  )
)::text
from (select) as one left join pg_publication p on p.pubname = $1::text::name
