-- What a primary key for each of the tables $1 has to suit. That of a partition is made on its root.
select coalesce(json_object_agg(asked.oid::int8, json_build_object(
  'root', format('%s.%I', root.relnamespace::regnamespace, root.relname),
  'has_children', cardinality(tree.oids) > 1,
  'allows_key', root.relkind <> 'p' or (
    not exists (select from pg_partitioned_table where partrelid = any(tree.oids) and partexprs is not null)
    and not exists (select from pg_class where oid = any(tree.oids) and relkind = 'f')
  ),
  'taken', array(select distinct attname from pg_attribute where attrelid = any(tree.oids) and attnum > 0),
  'has_id', exists (select from pg_attribute where attrelid = root.oid and attname = 'id' and attgenerated <> 'v'),
  'nullable', array(select quote_ident(attname) from pg_attribute where attrelid = root.oid and not attnotnull),
  'partitioned_by', array(
    select distinct quote_ident(attname) from pg_partitioned_table
    join pg_attribute on attrelid = partrelid and attnum = any(partattrs::int2[])
    where partrelid = any(tree.oids) order by 1
  ),
  'unique', indexes.of_root -> 0,
  'partition_keys', coalesce(indexes.of_partitions, '[]')
)), '{}')::text
from pg_class asked
join pg_class root on root.oid = coalesce(pg_partition_root(asked.oid), asked.oid)
cross join lateral (
  with recursive below (oid) as (select root.oid union select inhrelid from below join pg_inherits on inhparent = below.oid)
  select array_agg(oid) as oids from below
) tree
cross join lateral (
  select
    json_agg(to_json(key.columns) order by indexrelid) filter (where indrelid = root.oid and key.is_filled) as of_root,
    json_agg(json_build_object(
      'table', format('%s.%I', part.relnamespace::regnamespace, part.relname),
      'name', quote_ident(c.conname),
      'columns', key.columns,
      'is_referenced', exists (select from pg_constraint f where f.contype = 'f' and f.conindid = indexrelid)
    ) order by indrelid) filter (where part.relispartition and c.conparentid = 0) as of_partitions
  from pg_index
  join pg_class part on part.oid = indrelid
  left join pg_constraint c on c.conindid = indexrelid and c.contype = 'p'
  cross join lateral (
    select array_agg(quote_ident(attname) order by place) as columns, bool_and(attnotnull) as is_filled
    from unnest((indkey::int2[])[0:indnkeyatts - 1]) with ordinality as used (number, place)
    join pg_attribute on attrelid = indrelid and attnum = number
  ) key
  where indrelid = any(tree.oids) and indisunique and indisvalid and indpred is null and indexprs is null
) indexes
where asked.oid = any($1::int8[]::oid[])
