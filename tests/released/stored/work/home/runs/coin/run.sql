BEGIN TRANSACTION;
CREATE TABLE alerts (id INTEGER PRIMARY KEY, rule TEXT NOT NULL, message TEXT NOT NULL, time REAL NOT NULL,
    UNIQUE (rule, message));
INSERT INTO "alerts" VALUES(1,'plan','With agent.max_turn_tokens = 1, most replies will be cut off.',1.79861433723170185093e+09);
CREATE TABLE bodies (
    episode INTEGER PRIMARY KEY REFERENCES episodes,
    error TEXT NOT NULL, patch TEXT NOT NULL, test_output TEXT NOT NULL, not_passed TEXT NOT NULL
);
INSERT INTO "bodies" VALUES(1,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(2,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(3,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(4,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(5,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(6,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(7,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(8,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(9,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(10,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(11,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(12,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(13,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(14,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(15,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(16,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(17,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(18,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(19,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(20,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(21,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(22,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(23,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(24,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(25,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(26,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(27,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(28,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(29,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(30,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(31,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(32,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(33,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(34,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(35,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(36,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(37,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(38,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(39,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(40,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(41,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(42,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(43,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(44,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(45,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(46,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(47,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(48,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(49,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(50,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(51,'','','','{"won": "not run"}');
INSERT INTO "bodies" VALUES(52,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(53,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(54,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(55,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(56,'','diff --git a/won b/won
new file mode 100644
index 0000000..7cfab5b
--- /dev/null
+++ b/won
@@ -0,0 +1 @@
+yes
','PASSED won
','{}');
INSERT INTO "bodies" VALUES(57,'','','','{}');
INSERT INTO "bodies" VALUES(58,'','','','{}');
INSERT INTO "bodies" VALUES(59,'','','','{}');
INSERT INTO "bodies" VALUES(60,'','','','{}');
INSERT INTO "bodies" VALUES(61,'','','','{}');
INSERT INTO "bodies" VALUES(62,'','','','{}');
INSERT INTO "bodies" VALUES(63,'','','','{}');
INSERT INTO "bodies" VALUES(64,'','','','{}');
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY, group_id INTEGER NOT NULL REFERENCES groups, rollout INTEGER NOT NULL,
    phase TEXT NOT NULL DEFAULT 'sandbox', ending TEXT, error_class TEXT NOT NULL DEFAULT '',
    reward REAL, parts TEXT NOT NULL DEFAULT '{}', flags TEXT NOT NULL DEFAULT '[]', advantage REAL, version INTEGER,
    turns INTEGER NOT NULL DEFAULT 0, sampled_tokens INTEGER NOT NULL DEFAULT 0,
    began REAL NOT NULL, acting REAL, grading REAL, ended REAL
);
INSERT INTO "episodes" VALUES(1,1,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',NULL,0,1,1,1.79861434423207569121e+09,1.79861434427910184862e+09,1.79861434431987380982e+09,1.79861434441834235195e+09);
INSERT INTO "episodes" VALUES(2,1,1,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',NULL,0,1,1,1.79861434423239469528e+09,1.79861434432677483557e+09,1.79861434434015536303e+09,1.79861434442477393152e+09);
INSERT INTO "episodes" VALUES(3,2,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,0,1,1,1.79861434423251748083e+09,1.79861434434066414832e+09,1.79861434436032104492e+09,1.79861434443257927891e+09);
INSERT INTO "episodes" VALUES(4,2,1,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',NULL,0,1,1,1.7986143442326369286e+09,1.79861434435137486462e+09,1.79861434435978102689e+09,1.79861434443688583371e+09);
INSERT INTO "episodes" VALUES(5,3,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,0,1,1,1.79861434445014762876e+09,1.79861434454011058807e+09,1.79861434459356641767e+09,1.79861434477873730663e+09);
INSERT INTO "episodes" VALUES(6,3,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,0,1,1,1.79861434445038866989e+09,1.79861434453029608729e+09,1.79861434455700945848e+09,1.79861434473943877223e+09);
INSERT INTO "episodes" VALUES(7,3,2,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-1.499997000006,0,1,1,1.79861434445050597189e+09,1.79861434455291962618e+09,1.79861434458433532717e+09,1.79861434477360248567e+09);
INSERT INTO "episodes" VALUES(8,3,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,0,1,1,1.79861434445062589649e+09,1.79861434455165338517e+09,1.79861434459487724304e+09,1.79861434478341484068e+09);
INSERT INTO "episodes" VALUES(9,4,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,0,1,1,1.79861434449273133282e+09,1.79861434456077790263e+09,1.79861434460058975219e+09,1.79861434478405714035e+09);
INSERT INTO "episodes" VALUES(10,4,1,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,0,1,1,1.79861434449299311634e+09,1.7986143445575723648e+09,1.79861434458679461485e+09,1.79861434477171182634e+09);
INSERT INTO "episodes" VALUES(11,4,2,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,0,1,1,1.79861434449314045911e+09,1.79861434459593534469e+09,1.79861434461951470373e+09,1.79861434478382396697e+09);
INSERT INTO "episodes" VALUES(12,4,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,0,1,1,1.79861434449325013158e+09,1798614344.60176,1.79861434464035105712e+09,1.79861434479550361632e+09);
INSERT INTO "episodes" VALUES(13,5,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,0,1,1,1.7986143447870514393e+09,1.79861434485153079028e+09,1.79861434489453673362e+09,1.79861434506859445576e+09);
INSERT INTO "episodes" VALUES(14,5,1,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,0,1,1,1.79861434478730034826e+09,1.79861434485855841642e+09,1.79861434489568543433e+09,1.79861434513098216057e+09);
INSERT INTO "episodes" VALUES(15,5,2,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,0,1,1,1.79861434478741121292e+09,1.79861434485544252398e+09,1.79861434490042543408e+09,1.79861434522009801867e+09);
INSERT INTO "episodes" VALUES(16,5,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,0,1,1,1.79861434478774118422e+09,1.79861434486054253575e+09,1.79861434490109896658e+09,1.79861434522799348836e+09);
INSERT INTO "episodes" VALUES(17,6,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,0,1,1,1.79861434480796122548e+09,1.79861434487469220157e+09,1.79861434489725446699e+09,1.79861434520562076563e+09);
INSERT INTO "episodes" VALUES(18,6,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,0,1,1,1.79861434480818581579e+09,1.79861434488000655178e+09,1.79861434490277099606e+09,1.79861434523091077803e+09);
INSERT INTO "episodes" VALUES(19,6,2,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,0,1,1,1.79861434480829763407e+09,1.79861434488926148411e+09,1.79861434492281246182e+09,1.79861434522828507421e+09);
INSERT INTO "episodes" VALUES(20,6,3,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,0,1,1,1.79861434480840539935e+09,1.79861434488788223266e+09,1.79861434491104698173e+09,1.79861434520585250851e+09);
INSERT INTO "episodes" VALUES(21,7,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,1,1,1,1.79861434501921701426e+09,1.79861434512898516651e+09,1.79861434521568512917e+09,1.79861434524307513237e+09);
INSERT INTO "episodes" VALUES(22,7,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,1,1,1,1.79861434501990342135e+09,1.79861434514324188232e+09,1.79861434521824145311e+09,1.79861434524520564081e+09);
INSERT INTO "episodes" VALUES(23,7,2,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,1,1,1,1798614345.02006,1.79861434515899157524e+09,1.79861434521784901616e+09,1.7986143452454705238e+09);
INSERT INTO "episodes" VALUES(24,7,3,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-1.499997000006,1,1,1,1.79861434502016043655e+09,1.79861434518184399602e+09,1.79861434520957374572e+09,1798614345.2426);
INSERT INTO "episodes" VALUES(25,8,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,1,1,1,1.79861434503560185436e+09,1.79861434515981912611e+09,1.7986143452196245193e+09,1.79861434524712014192e+09);
INSERT INTO "episodes" VALUES(26,8,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,1,1,1,1.79861434503586244582e+09,1.79861434520708465571e+09,1.79861434523844957358e+09,1.79861434525952529903e+09);
INSERT INTO "episodes" VALUES(27,8,2,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,1,1,1,1.79861434503597187998e+09,1.79861434521210050577e+09,1.79861434524011397362e+09,1.79861434525215888027e+09);
INSERT INTO "episodes" VALUES(28,8,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,1,1,1,1.79861434503608632086e+09,1.79861434521125864976e+09,1.79861434523899149889e+09,1.79861434525644254688e+09);
INSERT INTO "episodes" VALUES(29,9,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,1,1,1,1798614345.08992,1.7986143452147819996e+09,1.79861434524088454247e+09,1.79861434529906296731e+09);
INSERT INTO "episodes" VALUES(30,9,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,1,1,1,1.79861434509544730183e+09,1.79861434521881890296e+09,1.79861434524180531504e+09,1.79861434529142165186e+09);
INSERT INTO "episodes" VALUES(31,10,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',NULL,1,1,1,1.79861434509729218485e+09,1.79861434522057676314e+09,1.79861434523597669594e+09,1.79861434525126504899e+09);
INSERT INTO "episodes" VALUES(32,10,1,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',NULL,1,1,1,1.79861434509748554233e+09,1.79861434523254346854e+09,1.79861434524469947812e+09,1.79861434525154328346e+09);
INSERT INTO "episodes" VALUES(33,11,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,2,1,1,1.79861434532121038437e+09,1.79861434543062758449e+09,1.79861434545677947999e+09,1.79861434551732659345e+09);
INSERT INTO "episodes" VALUES(34,11,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,2,1,1,1.7986143453213975429e+09,1.79861434536449503896e+09,1.79861434543839979172e+09,1.79861434544809651375e+09);
INSERT INTO "episodes" VALUES(35,11,2,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,2,1,1,1.7986143453214960098e+09,1.79861434543191337585e+09,1.79861434546327733988e+09,1.79861434552112388609e+09);
INSERT INTO "episodes" VALUES(36,11,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,2,1,1,1.79861434532159209249e+09,1.79861434542509841913e+09,1.79861434545283961289e+09,1.79861434550686955457e+09);
INSERT INTO "episodes" VALUES(37,12,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,2,1,1,1.79861434533865070339e+09,1.79861434544244360922e+09,1.79861434550747203821e+09,1.79861434552139282227e+09);
INSERT INTO "episodes" VALUES(38,12,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,2,1,1,1.79861434533892297748e+09,1.7986143455111603737e+09,1.79861434553237366671e+09,1.79861434554588866226e+09);
INSERT INTO "episodes" VALUES(39,12,2,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,2,1,1,1.79861434533958601958e+09,1.79861434551487612719e+09,1.79861434553452491759e+09,1.79861434554716634751e+09);
INSERT INTO "episodes" VALUES(40,12,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.0,2,1,1,1.79861434533970165252e+09,1.79861434550782084461e+09,1.79861434552907347673e+09,1.79861434553974461553e+09);
INSERT INTO "episodes" VALUES(41,13,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,2,1,1,1.79861434536359262462e+09,1.79861434551032018658e+09,1.79861434553005242352e+09,1.79861434554418301579e+09);
INSERT INTO "episodes" VALUES(42,13,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,2,1,1,1.79861434536376452444e+09,1.79861434551566600802e+09,1.79861434553827881808e+09,1.79861434554694557194e+09);
INSERT INTO "episodes" VALUES(43,14,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',NULL,2,1,1,1.79861434536386346821e+09,1.7986143455182647705e+09,1.79861434553376507757e+09,1.79861434554636168484e+09);
INSERT INTO "episodes" VALUES(44,14,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,2,1,1,1.79861434536396074292e+09,1.79861434554923343663e+09,1.79861434555467033383e+09,1.79861434555695891375e+09);
INSERT INTO "episodes" VALUES(45,15,0,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,3,1,1,1.79861434558290028576e+09,1.79861434569439148905e+09,1.79861434577110171316e+09,1.7986143458017508983e+09);
INSERT INTO "episodes" VALUES(46,15,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,3,1,1,1.79861434558315491671e+09,1.79861434572141623503e+09,1.7986143457894935608e+09,1.79861434581513619421e+09);
INSERT INTO "episodes" VALUES(47,15,2,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',8.66023903787036752888e-01,3,1,1,1798614345.58326,1.79861434573005175589e+09,1.79861434579991817479e+09,1.79861434582093954086e+09);
INSERT INTO "episodes" VALUES(48,15,3,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-8.66023903787036752888e-01,3,1,1,1.79861434558335399631e+09,1.79861434574305629726e+09,1.79861434578854060173e+09,1.79861434580948686598e+09);
INSERT INTO "episodes" VALUES(49,16,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,3,1,1,1.79861434561100077631e+09,1.79861434573100090021e+09,1.7986143457971932888e+09,1798614345.81796);
INSERT INTO "episodes" VALUES(50,16,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,3,1,1,1.79861434561125326154e+09,1.79861434574431228641e+09,1.79861434580029439919e+09,1.79861434582071042062e+09);
INSERT INTO "episodes" VALUES(51,16,2,'ended','finished','',0.0,'{"fail_to_pass": 0.0}','["empty_patch", "tests_not_run", "turn_cut_off"]',-1.499997000006,3,1,1,1.79861434561173367499e+09,1.79861434576710534092e+09,1.7986143457951383591e+09,1.79861434581566786766e+09);
INSERT INTO "episodes" VALUES(52,16,3,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',0.499999000002,3,1,1,1.79861434561183691025e+09,1.79861434574533534053e+09,1.79861434580254101757e+09,1.79861434582289648055e+09);
INSERT INTO "episodes" VALUES(53,17,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,3,1,1,1.79861434565506386759e+09,1.79861434577933263778e+09,1.79861434580782341956e+09,1.79861434582199764247e+09);
INSERT INTO "episodes" VALUES(54,17,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,3,1,1,1.798614345655282259e+09,1.79861434577326059344e+09,1.79861434580721402162e+09,1.79861434582313728337e+09);
INSERT INTO "episodes" VALUES(55,18,0,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,3,1,1,1.79861434565538692471e+09,1.79861434582715654377e+09,1.79861434583483695984e+09,1.79861434583724093434e+09);
INSERT INTO "episodes" VALUES(56,18,1,'ended','finished','',1.0,'{"fail_to_pass": 1.0}','["turn_cut_off"]',NULL,3,1,1,1.7986143456554818153e+09,1.79861434582987284665e+09,1.79861434584009242053e+09,1.79861434584346699719e+09);
INSERT INTO "episodes" VALUES(57,19,0,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434587083458902e+09,NULL,NULL,1.79861434592074775698e+09);
INSERT INTO "episodes" VALUES(58,19,1,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434587108182906e+09,NULL,NULL,1.7986143459328334331e+09);
INSERT INTO "episodes" VALUES(59,19,2,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434587118577954e+09,NULL,NULL,1.79861434593690657618e+09);
INSERT INTO "episodes" VALUES(60,19,3,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434587128090865e+09,NULL,NULL,1.79861434593621087076e+09);
INSERT INTO "episodes" VALUES(61,20,0,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434588295125962e+09,NULL,NULL,1.79861434593513298037e+09);
INSERT INTO "episodes" VALUES(62,20,1,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.7986143458831884861e+09,NULL,NULL,1.79861434589633965496e+09);
INSERT INTO "episodes" VALUES(63,20,2,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434588361763955e+09,NULL,NULL,1.79861434589609622955e+09);
INSERT INTO "episodes" VALUES(64,20,3,'ended','cancelled','',NULL,'{}','[]',NULL,NULL,0,0,1.79861434588372111321e+09,NULL,NULL,1.79861434589624118803e+09);
CREATE TABLE evals (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, voided INTEGER NOT NULL DEFAULT 0, solved INTEGER NOT NULL,
    episodes INTEGER NOT NULL, unscored INTEGER NOT NULL, began REAL NOT NULL, ended REAL NOT NULL
);
INSERT INTO "evals" VALUES(1,0,0,1,4,0,1.79861434422423434255e+09,1.79861434443760156631e+09);
INSERT INTO "evals" VALUES(2,1,0,2,4,0,1798614345.07115,1.79861434529952287676e+09);
INSERT INTO "evals" VALUES(3,2,0,3,4,0,1.79861434535907125471e+09,1.79861434555745196336e+09);
INSERT INTO "evals" VALUES(4,3,0,4,4,0,1.7986143456450302601e+09,1.79861434584387660023e+09);
CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, message TEXT NOT NULL);
INSERT INTO "events" VALUES(1,1.798614337218470335e+09,'run','Started.');
INSERT INTO "events" VALUES(2,1.79861434506951069827e+09,'checkpoint','Saved step 1.');
INSERT INTO "events" VALUES(3,1.79861434535871934892e+09,'checkpoint','Saved step 2.');
INSERT INTO "events" VALUES(4,1.79861434563373088837e+09,'checkpoint','Saved step 3.');
INSERT INTO "events" VALUES(5,1.7986143458926558494e+09,'operator','Stopping: the step being trained is finished and saved.');
INSERT INTO "events" VALUES(6,1.79861434589458775521e+09,'checkpoint','Saved step 4.');
INSERT INTO "events" VALUES(7,1.79861434596879434582e+09,'run','Stopped.');
CREATE TABLE groups (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, task TEXT NOT NULL, epoch INTEGER NOT NULL,
    version INTEGER NOT NULL, newest INTEGER, state TEXT NOT NULL DEFAULT 'running', step INTEGER,
    voided INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "groups" VALUES(1,'eval','t4',0,0,NULL,'used',0,0);
INSERT INTO "groups" VALUES(2,'eval','t5',0,0,NULL,'used',0,0);
INSERT INTO "groups" VALUES(3,'train','t2',0,0,0,'used',1,0);
INSERT INTO "groups" VALUES(4,'train','t1',0,0,0,'used',1,0);
INSERT INTO "groups" VALUES(5,'train','t3',0,0,0,'used',2,0);
INSERT INTO "groups" VALUES(6,'train','t0',0,0,0,'used',2,0);
INSERT INTO "groups" VALUES(7,'train','t3',1,1,1,'used',3,0);
INSERT INTO "groups" VALUES(8,'train','t2',1,1,1,'used',3,0);
INSERT INTO "groups" VALUES(9,'eval','t4',0,1,NULL,'used',1,0);
INSERT INTO "groups" VALUES(10,'eval','t5',0,1,NULL,'used',1,0);
INSERT INTO "groups" VALUES(11,'train','t1',1,2,2,'used',4,0);
INSERT INTO "groups" VALUES(12,'train','t0',1,2,2,'used',4,0);
INSERT INTO "groups" VALUES(13,'eval','t4',0,2,NULL,'used',2,0);
INSERT INTO "groups" VALUES(14,'eval','t5',0,2,NULL,'used',2,0);
INSERT INTO "groups" VALUES(15,'train','t2',2,3,3,'ready',NULL,0);
INSERT INTO "groups" VALUES(16,'train','t3',2,3,3,'ready',NULL,0);
INSERT INTO "groups" VALUES(17,'eval','t4',0,3,NULL,'used',3,0);
INSERT INTO "groups" VALUES(18,'eval','t5',0,3,NULL,'used',3,0);
INSERT INTO "groups" VALUES(19,'train','t0',2,4,NULL,'cancelled',NULL,0);
INSERT INTO "groups" VALUES(20,'train','t1',2,4,NULL,'cancelled',NULL,0);
CREATE TABLE run (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT INTO "run" VALUES('activity','');
INSERT INTO "run" VALUES('checkpoint_step',4);
INSERT INTO "run" VALUES('comparable_from',0);
INSERT INTO "run" VALUES('contest','9b466365fd326b5f6661352727433de4c9c07f2a3c63fb007b8885ca736e0624');
INSERT INTO "run" VALUES('created',1.79861433721803617479e+09);
INSERT INTO "run" VALUES('ended',1.7986143459687349796e+09);
INSERT INTO "run" VALUES('error','');
INSERT INTO "run" VALUES('eval_conditions/0','{"model": {"context": 128}, "agent": {"name": "/tmp/appliance-released/project/coin.py:Coin", "max_turns": 2, "max_turn_tokens": 1, "timeout": 1800.0, "api": "auto", "command": "", "folder": "", "skill": ""}, "eval": {"temperature": 1.0}}');
INSERT INTO "run" VALUES('eval_conditions/1','{"model": {"context": 128}, "agent": {"name": "/tmp/appliance-released/project/coin.py:Coin", "max_turns": 2, "max_turn_tokens": 1, "timeout": 1800.0, "api": "auto", "command": "", "folder": "", "skill": ""}, "eval": {"temperature": 1.0}}');
INSERT INTO "run" VALUES('eval_conditions/2','{"model": {"context": 128}, "agent": {"name": "/tmp/appliance-released/project/coin.py:Coin", "max_turns": 2, "max_turn_tokens": 1, "timeout": 1800.0, "api": "auto", "command": "", "folder": "", "skill": ""}, "eval": {"temperature": 1.0}}');
INSERT INTO "run" VALUES('eval_conditions/3','{"model": {"context": 128}, "agent": {"name": "/tmp/appliance-released/project/coin.py:Coin", "max_turns": 2, "max_turn_tokens": 1, "timeout": 1800.0, "api": "auto", "command": "", "folder": "", "skill": ""}, "eval": {"temperature": 1.0}}');
INSERT INTO "run" VALUES('evaluated_with','({''model'': {''context'': 128}, ''agent'': {''name'': ''/tmp/appliance-released/project/coin.py:Coin'', ''max_turns'': 2, ''max_turn_tokens'': 1, ''timeout'': 1800.0, ''api'': ''auto'', ''command'': '''', ''folder'': '''', ''skill'': ''''}, ''eval'': {''temperature'': 1.0}}, [''t4'', ''t5''])');
INSERT INTO "run" VALUES('exit_code',0);
INSERT INTO "run" VALUES('gpus','{"train": [], "serve": []}');
INSERT INTO "run" VALUES('model_folder','/tmp/appliance-released/model');
INSERT INTO "run" VALUES('model_name','/tmp/appliance-released/model');
INSERT INTO "run" VALUES('paused_for','');
INSERT INTO "run" VALUES('pid',20883);
INSERT INTO "run" VALUES('pid_started','an-earlier-boot/143384');
INSERT INTO "run" VALUES('pulse','{"time": 1798614345.2695014, "requests": 0, "updating": false, "free_bytes": 80802439168, "bytes_per_second": null, "episodes": {"29": {"pid": null, "command": "", "sampling": false}, "30": {"pid": 21161, "command": "", "sampling": false}}}');
INSERT INTO "run" VALUES('recipe','[run]
name = "coin"

[model]
name = "/tmp/appliance-released/model"
revision = ""
context = 128
tool_format = "auto"
thinking = "auto"

[tasks]
source = "/tmp/appliance-released/project/tasks.jsonl"
format = "auto"
revision = ""
split = "train"
include = []
exclude = []
held_out = 0
held_out_seed = 0
limit = 0
admission_runs = 1

[agent]
name = "/tmp/appliance-released/project/coin.py:Coin"
max_turns = 2
max_turn_tokens = 1
timeout = 1800.0
api = "auto"
command = ""
folder = ""
skill = ""

[sandbox]
runtime = "bubblewrap"
command_timeout = 300.0
memory_mib = 4096
output_kib = 8192
processes = 512
parallel_pulls = 4
hub_mirror = ""
swerex = []

[train]
trainer = "auto"
steps = 50
max_hours = 0.0
groups = 2
group_size = 4
seed = 0
temperature = 1.0
concurrency = 64
max_staleness = 1
drop_stale = false
draw = "epochs"
refill = 0
advantage = "grpo"
scale_by_std = true
mask_unfinished = false
loss_mean = "episode"
ratio = "token"
lr = 0.01
warmup_steps = 0
lr_decay = "none"
adam_beta2 = 0.99
weight_decay = 0.0
lora_rank = 1
updates_per_step = 1
clip_low = 0.2
clip_high = 0.28
dual_clip = 0.0
kl = 0.0
importance_cap = 2.0
max_grad_norm = 1.0
step_timeout = 21600.0
restarts = 3
save_every = 1
keep_checkpoints = 2

[eval]
enabled = true
every = 1
source = ""
revision = ""
split = "test"
limit = 0
samples = 2
temperature = 1.0

[health]
pilot = false
pilot_groups = 16
pause = false
min_free_gib = 1.0

[report]
wandb = "auto"
project = ""
tensorboard = false

[gpus]
train = 0
serve = 0

[cluster]
address = ""
train_nodes = 0
serve_nodes = 0
private_network = false

[slime]
stack = "auto"
image = ""
tensor_parallel = 0
context_parallel = 0
expert_parallel = 0
pipeline_parallel = 0
optimizer_offload = "auto"
gpus_per_engine = 0
model_flags = []
flags = []
');
INSERT INTO "run" VALUES('sampled_with','{"run":{"name":"coin"},"model":{"name":"/tmp/appliance-released/model","revision":"","context":128,"tool_format":"auto","thinking":"auto"},"tasks":{"source":"/tmp/appliance-released/project/tasks.jsonl","format":"auto","revision":"","split":"train","include":[],"exclude":[],"held_out":0,"held_out_seed":0,"limit":0,"admission_runs":1},"agent":{"name":"/tmp/appliance-released/project/coin.py:Coin","max_turns":2,"max_turn_tokens":1,"timeout":1800.0,"api":"auto","command":"","folder":"","skill":""},"sandbox":{"runtime":"bubblewrap","command_timeout":300.0,"memory_mib":4096,"output_kib":8192,"processes":512,"parallel_pulls":4,"hub_mirror":"","swerex":[]},"train":{"trainer":"auto","groups":2,"group_size":4,"seed":0,"temperature":1.0,"concurrency":64,"max_staleness":1,"drop_stale":false,"draw":"epochs","refill":0,"advantage":"grpo","scale_by_std":true,"mask_unfinished":false,"loss_mean":"episode","ratio":"token","adam_beta2":0.99,"weight_decay":0.0,"lora_rank":1,"updates_per_step":1,"clip_low":0.2,"clip_high":0.28,"dual_clip":0.0,"kl":0.0,"importance_cap":2.0,"max_grad_norm":1.0,"step_timeout":21600.0,"keep_checkpoints":2},"gpus":{"train":0,"serve":0},"cluster":{"address":"","train_nodes":0,"serve_nodes":0,"private_network":false},"slime":{"stack":"auto","image":"","tensor_parallel":0,"context_parallel":0,"expert_parallel":0,"pipeline_parallel":0,"optimizer_offload":"auto","gpus_per_engine":0,"model_flags":[],"flags":[]}}');
INSERT INTO "run" VALUES('seconds_used',8.7515118050000637595e+00);
INSERT INTO "run" VALUES('secrets_given','');
INSERT INTO "run" VALUES('started',1.79861433721818947794e+09);
INSERT INTO "run" VALUES('state','stopped');
INSERT INTO "run" VALUES('steps',50);
INSERT INTO "run" VALUES('versions','Linux, Python 3.11.2
commit 9a425a3afd34b865e06e70e361aa73ef42e7165d
huggingface-hub 2.8.0
tokenizers 0.23.3
uv 0.13.15
torch 2.13.0+cpu
transformers 5.27.1
peft 0.22.0');
CREATE TABLE set_aside (task TEXT PRIMARY KEY, reason TEXT NOT NULL, by_operator INTEGER NOT NULL);
CREATE TABLE setup (
    name TEXT PRIMARY KEY, title TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'waiting',
    detail TEXT NOT NULL DEFAULT '', done INTEGER NOT NULL DEFAULT 0, total INTEGER NOT NULL DEFAULT 0,
    started REAL, ended REAL
);
INSERT INTO "setup" VALUES('sandbox','Start a sandbox (bubblewrap)','done','',0,0,1.79861433724301147465e+09,1.79861433876455068586e+09);
INSERT INTO "setup" VALUES('tasks','Read the tasks (/tmp/appliance-released/project/tasks.jsonl)','done','',0,0,1.79861433876503562924e+09,1.7986143388015744686e+09);
INSERT INTO "setup" VALUES('model','Get the model (/tmp/appliance-released/model)','done','',0,0,1.79861433880203700061e+09,1.79861433901076459883e+09);
INSERT INTO "setup" VALUES('packages','Install PyTorch (CPU)','done','',0,0,1.79861433901106595989e+09,1.79861433901516675946e+09);
INSERT INTO "setup" VALUES('trainer','Start the trainer','done','',0,0,1.79861433901913762099e+09,1.79861434422123551372e+09);
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, voided INTEGER NOT NULL DEFAULT 0, reward REAL NOT NULL,
    episodes INTEGER NOT NULL, groups INTEGER NOT NULL, mixed_groups INTEGER NOT NULL, metrics TEXT NOT NULL,
    began REAL NOT NULL, batched REAL NOT NULL, ended REAL NOT NULL
);
INSERT INTO "steps" VALUES(1,1,0,0.625,8,2,2,'{"loss": 1.4901161193847656e-08, "grad_norm": 1.956541895866394, "lr": 0.01, "updates": 1, "trained_tokens": 8, "computed_tokens": 35, "clip_fraction": 0.0, "logprob_gap": 4.76837158203125e-07, "entropy": 10.145150184631348, "turns": 8, "segments": 8, "malformed_calls": 0, "turns_cut_off": 8, "full_contexts": 0, "cut_off": 3, "touched_tests": 0, "staleness": 0, "replaced_groups": 0, "trained_groups": 2}',1.79861434422391247749e+09,1.79861434480633711812e+09,1.79861434499681639665e+09);
INSERT INTO "steps" VALUES(2,2,0,0.5,8,2,2,'{"loss": -0.10780944675207138, "grad_norm": 1.2555301189422607, "lr": 0.01, "updates": 1, "trained_tokens": 8, "computed_tokens": 35, "clip_fraction": 0.0, "logprob_gap": 0.21318352222442627, "entropy": 10.140044212341309, "turns": 8, "segments": 8, "malformed_calls": 0, "turns_cut_off": 8, "full_contexts": 0, "cut_off": 4, "touched_tests": 0, "staleness": 1, "replaced_groups": 0, "trained_groups": 2}',1.79861434506972241403e+09,1.79861434523830342286e+09,1.79861434531364965442e+09);
INSERT INTO "steps" VALUES(3,3,0,0.875,8,2,1,'{"loss": 0.04765816032886505, "grad_norm": 1.1470969915390015, "lr": 0.01, "updates": 1, "trained_tokens": 4, "computed_tokens": 35, "clip_fraction": 0.0, "logprob_gap": 0.22579419612884521, "entropy": 10.140202522277832, "turns": 8, "segments": 8, "malformed_calls": 0, "turns_cut_off": 8, "full_contexts": 0, "cut_off": 1, "touched_tests": 0, "staleness": 1, "replaced_groups": 0, "trained_groups": 1}',1.79861434535891461373e+09,1.79861434535935735701e+09,1.79861434557257866863e+09);
INSERT INTO "steps" VALUES(4,4,0,0.75,8,2,1,'{"loss": -0.0521504208445549, "grad_norm": 0.9848695993423462, "lr": 0.01, "updates": 1, "trained_tokens": 4, "computed_tokens": 35, "clip_fraction": 0.0, "logprob_gap": 0.1505115032196045, "entropy": 10.142154693603516, "turns": 8, "segments": 8, "malformed_calls": 0, "turns_cut_off": 8, "full_contexts": 0, "cut_off": 2, "touched_tests": 0, "staleness": 1, "replaced_groups": 0, "trained_groups": 1}',1.79861434563391637802e+09,1.79861434564569902419e+09,1.79861434585871767998e+09);
CREATE TABLE turns (
    id INTEGER PRIMARY KEY, episode INTEGER NOT NULL REFERENCES episodes, number INTEGER NOT NULL,
    segment INTEGER NOT NULL, messages TEXT NOT NULL, reply TEXT NOT NULL, finish TEXT NOT NULL,
    began REAL NOT NULL, ended REAL NOT NULL,
    given BLOB NOT NULL, sampled BLOB NOT NULL, logprobs BLOB NOT NULL, versions BLOB NOT NULL
);
INSERT INTO "turns" VALUES(1,1,0,0,'[{"role": "user", "content": "Heads or tails?"}]','Setup','turn_tokens',1.79861434428067612652e+09,1.79861434431953263286e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'FBB90000',X'13CC07C1',X'00000000');
INSERT INTO "turns" VALUES(2,2,0,0,'[{"role": "user", "content": "Heads or tails?"}]','among','turn_tokens',1.79861434432736492158e+09,1.79861434433987951277e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'35860000',X'330134C1',X'00000000');
INSERT INTO "turns" VALUES(3,3,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Sheet','turn_tokens',1.79861434434112739564e+09,1.79861434435076332095e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'39570000',X'577F2FC1',X'00000000');
INSERT INTO "turns" VALUES(4,4,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' pancakes','turn_tokens',1.79861434435180306433e+09,1.79861434435954427712e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'51B00000',X'E6F00CC1',X'00000000');
INSERT INTO "turns" VALUES(5,6,0,0,'[{"role": "user", "content": "Heads or tails?"}]','marked','turn_tokens',1.79861434453086471555e+09,1.79861434454663515086e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'157B0000',X'38CA15C1',X'00000000');
INSERT INTO "turns" VALUES(6,5,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' ventricle','turn_tokens',1.79861434454066491123e+09,1.79861434456288337702e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'C8960000',X'10C735C1',X'00000000');
INSERT INTO "turns" VALUES(7,8,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' fra','turn_tokens',1.7986143445522725582e+09,1.7986143445827870369e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'3F220000',X'00AB18C1',X'00000000');
INSERT INTO "turns" VALUES(8,7,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' determin','turn_tokens',1.79861434455354094507e+09,1.79861434458410382269e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'F6420000',X'F4CFF8C0',X'00000000');
INSERT INTO "turns" VALUES(9,10,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' pedagogy','turn_tokens',1.79861434455805516237e+09,1798614344.58652,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'E76E0000',X'1DEF16C1',X'00000000');
INSERT INTO "turns" VALUES(10,9,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' fertile','turn_tokens',1.7986143445613884925e+09,1.79861434458710956569e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'2D370000',X'0AE61CC1',X'00000000');
INSERT INTO "turns" VALUES(11,11,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' overth','turn_tokens',1.79861434459914302824e+09,1.79861434461855077739e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'F2550000',X'FB0508C1',X'00000000');
INSERT INTO "turns" VALUES(12,12,0,0,'[{"role": "user", "content": "Heads or tails?"}]','igue','turn_tokens',1.79861434460470485689e+09,1.79861434462006568911e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'E0210000',X'41100AC1',X'00000000');
INSERT INTO "turns" VALUES(13,13,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' irritation','turn_tokens',1.79861434485205674178e+09,1.79861434489426445957e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'D6430000',X'831C2CC1',X'00000000');
INSERT INTO "turns" VALUES(14,15,0,0,'[{"role": "user", "content": "Heads or tails?"}]','cycles','turn_tokens',1.79861434485593771935e+09,1.79861434489510679246e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'BD760000',X'B2AF20C1',X'00000000');
INSERT INTO "turns" VALUES(15,14,0,0,'[{"role": "user", "content": "Heads or tails?"}]','nee','turn_tokens',1.79861434485900688164e+09,1798614344.89553,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'C45A0000',X'C6DCDFC0',X'00000000');
INSERT INTO "turns" VALUES(16,16,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' incomes','turn_tokens',1.79861434486097741128e+09,1.79861434489664077755e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'B2530000',X'3B9F3DC1',X'00000000');
INSERT INTO "turns" VALUES(17,17,0,0,'[{"role": "user", "content": "Heads or tails?"}]','apper','turn_tokens',1.79861434487525272368e+09,1.79861434489708042145e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'894D0000',X'78B02EC1',X'00000000');
INSERT INTO "turns" VALUES(18,18,0,0,'[{"role": "user", "content": "Heads or tails?"}]','agan','turn_tokens',1.79861434488054895402e+09,1.79861434489818620679e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'80270000',X'4C7228C1',X'00000000');
INSERT INTO "turns" VALUES(19,20,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' invoke','turn_tokens',1.79861434488842916483e+09,1.79861434491070270539e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'677E0000',X'339342C1',X'00000000');
INSERT INTO "turns" VALUES(20,19,0,0,'[{"role": "user", "content": "Heads or tails?"}]','graphs','turn_tokens',1.79861434488979530336e+09,1.79861434491133809088e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'99950000',X'A0E3F8C0',X'00000000');
INSERT INTO "turns" VALUES(21,21,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' daily','turn_tokens',1.79861434512961530689e+09,1.7986143451913728714e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'8C0B0000',X'022B13C1',X'01000000');
INSERT INTO "turns" VALUES(22,22,0,0,'[{"role": "user", "content": "Heads or tails?"}]','uction','turn_tokens',1.79861434514374542237e+09,1.79861434519586205487e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'3C2B0000',X'127D02C1',X'01000000');
INSERT INTO "turns" VALUES(23,23,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' histories','turn_tokens',1.79861434515951299668e+09,1.79861434520413637164e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'022D0000',X'A7E237C1',X'01000000');
INSERT INTO "turns" VALUES(24,25,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' herself','turn_tokens',1.79861434516016221044e+09,1798614345.20466,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'FA210000',X'108208C1',X'01000000');
INSERT INTO "turns" VALUES(25,24,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Kepler','turn_tokens',1.79861434519065976141e+09,1.7986143452093596458e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'CC690000',X'0E42FEC0',X'01000000');
INSERT INTO "turns" VALUES(26,26,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' hit','turn_tokens',1.7986143452075753212e+09,1.79861434522438240046e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'04150000',X'2CE017C1',X'01000000');
INSERT INTO "turns" VALUES(27,28,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' eclipse','turn_tokens',1.79861434521174407006e+09,1.79861434522518205637e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'CF570000',X'961322C1',X'01000000');
INSERT INTO "turns" VALUES(28,27,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' sequenced','turn_tokens',1.7986143452124488353e+09,1.79861434522564148899e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'4F860000',X'0A3E1CC1',X'01000000');
INSERT INTO "turns" VALUES(29,29,0,0,'[{"role": "user", "content": "Heads or tails?"}]','alus','turn_tokens',1.7986143452153074741e+09,1.79861434522593879696e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'CA6E0000',X'A20130C1',X'01000000');
INSERT INTO "turns" VALUES(30,30,0,0,'[{"role": "user", "content": "Heads or tails?"}]','urious','turn_tokens',1.79861434521929717056e+09,1.79861434522873592373e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'115E0000',X'74B621C1',X'01000000');
INSERT INTO "turns" VALUES(31,31,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' disposable','turn_tokens',1.79861434522105836865e+09,1.79861434523578667642e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'BF600000',X'22F803C1',X'01000000');
INSERT INTO "turns" VALUES(32,32,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' spider','turn_tokens',1.79861434523307943348e+09,1.79861434524451684947e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'463F0000',X'8A9F32C1',X'01000000');
INSERT INTO "turns" VALUES(33,34,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' streaming','turn_tokens',1.79861434536495089532e+09,1.7986143454146244526e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'C0550000',X'6AFE40C1',X'02000000');
INSERT INTO "turns" VALUES(34,36,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Development','turn_tokens',1.79861434542556619642e+09,1.79861434545088410379e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'2D130000',X'FC0944C1',X'02000000');
INSERT INTO "turns" VALUES(35,33,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' landfall','turn_tokens',1.79861434543114852907e+09,1.7986143454565491676e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'BEB80000',X'60F031C1',X'02000000');
INSERT INTO "turns" VALUES(36,35,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Croatian','turn_tokens',1798614345.43229,1.79861434546299672125e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'CA930000',X'C5611CC1',X'02000000');
INSERT INTO "turns" VALUES(37,37,0,0,'[{"role": "user", "content": "Heads or tails?"}]','elitis','turn_tokens',1.79861434544342327118e+09,1.79861434546355080602e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'74B10000',X'74D61BC1',X'02000000');
INSERT INTO "turns" VALUES(38,40,0,0,'[{"role": "user", "content": "Heads or tails?"}]','show','turn_tokens',1.79861434550829601291e+09,1.79861434552264976504e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'6A200000',X'1A7627C1',X'02000000');
INSERT INTO "turns" VALUES(39,41,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' positions','turn_tokens',1.79861434551082086563e+09,1.79861434552433848378e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'E3170000',X'276526C1',X'02000000');
INSERT INTO "turns" VALUES(40,38,0,0,'[{"role": "user", "content": "Heads or tails?"}]','PubMed','turn_tokens',1.79861434551146698e+09,1.79861434552469825749e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'293F0000',X'4AD82DC1',X'02000000');
INSERT INTO "turns" VALUES(41,39,0,0,'[{"role": "user", "content": "Heads or tails?"}]','anding','turn_tokens',1.79861434551539230348e+09,1.79861434553058600425e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'B85E0000',X'220107C1',X'02000000');
INSERT INTO "turns" VALUES(42,42,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Screening','turn_tokens',1.79861434551594161984e+09,1.79861434553318357467e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'9A790000',X'00052BC1',X'02000000');
INSERT INTO "turns" VALUES(43,43,0,0,'[{"role": "user", "content": "Heads or tails?"}]','uch','turn_tokens',1.79861434551938843733e+09,1.79861434553363370896e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'9D030000',X'46881EC1',X'02000000');
INSERT INTO "turns" VALUES(44,44,0,0,'[{"role": "user", "content": "Heads or tails?"}]','Tele','turn_tokens',1.79861434554969310765e+09,1.7986143455536665916e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'50780000',X'2A8B29C1',X'02000000');
INSERT INTO "turns" VALUES(45,45,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Bant','turn_tokens',1.7986143456949052811e+09,1.79861434577083659173e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'C6A50000',X'489A0CC1',X'03000000');
INSERT INTO "turns" VALUES(46,46,0,0,'[{"role": "user", "content": "Heads or tails?"}]','pertension','turn_tokens',1.79861434572197461129e+09,1.79861434577794742587e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'37850000',X'C6A818C1',X'03000000');
INSERT INTO "turns" VALUES(47,47,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Liberia','turn_tokens',1.79861434573054552077e+09,1.79861434578496050835e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'DA880000',X'BEB43BC1',X'03000000');
INSERT INTO "turns" VALUES(48,49,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' nesting','turn_tokens',1.79861434573168683047e+09,1.79861434578540349007e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'5F450000',X'4F8413C1',X'03000000');
INSERT INTO "turns" VALUES(49,48,0,0,'[{"role": "user", "content": "Heads or tails?"}]','ing','turn_tokens',1.79861434574353313449e+09,1.79861434578830361365e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'12010000',X'2B8533C1',X'03000000');
INSERT INTO "turns" VALUES(50,50,0,0,'[{"role": "user", "content": "Heads or tails?"}]','akov','turn_tokens',1.7986143457447085381e+09,1.79861434578876805303e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'148B0000',X'FC681FC1',X'03000000');
INSERT INTO "turns" VALUES(51,52,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' mosques','turn_tokens',1.79861434574569940565e+09,1.79861434578907656667e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'F3900000',X'49B011C1',X'03000000');
INSERT INTO "turns" VALUES(52,51,0,0,'[{"role": "user", "content": "Heads or tails?"}]','balance','turn_tokens',1.79861434576760482791e+09,1.79861434579489016527e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'FC530000',X'676219C1',X'03000000');
INSERT INTO "turns" VALUES(53,54,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Marks','turn_tokens',1.7986143457737023831e+09,1.79861434579609823225e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'CF8E0000',X'C0EF33C1',X'03000000');
INSERT INTO "turns" VALUES(54,53,0,0,'[{"role": "user", "content": "Heads or tails?"}]','Argument','turn_tokens',1.79861434577990698816e+09,1.79861434580105495457e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'01530000',X'867B12C1',X'03000000');
INSERT INTO "turns" VALUES(55,55,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' Exper','turn_tokens',1.79861434582763552664e+09,1.79861434583366680151e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'72180000',X'DEDE1EC1',X'03000000');
INSERT INTO "turns" VALUES(56,56,0,0,'[{"role": "user", "content": "Heads or tails?"}]',' variability','turn_tokens',1.79861434583039140697e+09,1.79861434583914089205e+09,X'01000000DA250000C60000007B0A000067010000FD000000EC1400000E160000A52B0000250D0000B70D000034010000D78600001C0000006A1B00009B01000097010000004D0000F61F000002000000C600000001000000FD0F0000C6000000513D00006300000063010000785A00002F00000002000000C600000001000000080200003B250000C6000000',X'D1370000',X'A8C317C1',X'03000000');
CREATE INDEX groups_by_step ON groups (step);
CREATE INDEX groups_by_state ON groups (state);
CREATE INDEX episodes_by_group ON episodes (group_id);
CREATE INDEX live_episodes ON episodes (id) WHERE ending IS NULL;
CREATE INDEX turns_by_episode ON turns (episode);
COMMIT;
PRAGMA user_version = 2;
PRAGMA journal_mode = wal;
