\set cents random(100, 50000)
INSERT INTO orders (customer_id, amount) SELECT id, :cents / 100.0 FROM customers ORDER BY random() LIMIT 1;
UPDATE orders SET status = 'paid' WHERE id = (SELECT min(id) FROM orders WHERE status = 'new') AND :cents % 3 > 0;
