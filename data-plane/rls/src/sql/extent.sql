-- What publication $2 streams of table $1: for each table that holds its rows, whether it is
-- published, and under which row filter and column list. Postgres 14 has neither, so they are read
-- in a way that it can parse.
with recursive publication as (select * from pg_publication where pubname = $2::text::name),
tree (oid) as (
  select $1::int8::oid
  union all
  select inhrelid from tree join pg_inherits on inhparent = tree.oid join pg_class c on c.oid = inhrelid
  where c.relispartition
),
entries as (
  select leaf.oid as leaf, up.oid, up.height, r.prrelid is not null as is_named, to_jsonb(r) as entry,
         p.puballtables or exists (
           select from pg_class c, {schemas} n where c.oid = up.oid and (n.pnpubid, n.pnnspid) = (p.oid, c.relnamespace)
         ) as is_whole,
         p.pubviaroot, {filter} as filter
  from publication p
  cross join tree join pg_class leaf on leaf.oid = tree.oid and leaf.relkind <> 'p'
  cross join lateral (
    select relid::oid, height from pg_partition_ancestors(leaf.oid) with ordinality as _ (relid, height)
    union select leaf.oid, 1
  ) up (oid, height)
  left join pg_publication_rel r on (r.prpubid, r.prrelid) = (p.oid, up.oid)
)
select leaf::int8, is_published, case when decides then filter end, case when decides then array(
  select attname::text from pg_attribute
  where attrelid = chosen.oid and attnum::text in (select jsonb_array_elements_text(nullif(entry -> 'prattrs', 'null')))
) else array[]::text[] end
from (
  select distinct on (leaf) *, is_named or is_whole as is_published,
         is_named and not is_whole and (pubviaroot or height = 1) as decides
  from entries
  order by leaf, is_named or is_whole desc, case when pubviaroot then -height else height end
) chosen
